"""The .tflite schema. Tests hold it against LiteRT's own bindings, and give the reason for each `-`."""

import numpy as np

from atoll.formats.flatbuffer import Schema
from atoll.graph.tensor import RESOURCE, STRING, VARIANT

IDENTIFIER = b"TFL3"
VERSION = 3

# In the order of their codes.
BUILTINS = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP
    FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC
    LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX
    SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD
    UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE
    UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX
    DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG PADV2 GREATER
    GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL NOT_EQUAL
    LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND
    LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE
    RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N
    GATHER_ND COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF
    WHILE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM BATCH_MATMUL
    PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS
    HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE
    READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL
    GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM
    ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD
    STABLEHLO_DIVIDE STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_RESHAPE STABLEHLO_CLAMP
    STABLEHLO_CONCATENATE STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE
    STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL
    STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER
    STABLEHLO_REMAINDER STABLEHLO_RSQRT STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER
    STABLEHLO_COMPARE STABLEHLO_CONVERT STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD
    STABLEHLO_IOTA STABLEHLO_DOT_GENERAL STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE
    STABLEHLO_GATHER STABLEHLO_TRANSPOSE DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE
    STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT STABLEHLO_CASE
""".split()  # noqa: SIM905
CODES = {name: code for code, name in enumerate(BUILTINS)}
CUSTOM_PREFIX = "CUSTOM:"  # Sets a custom operator apart from a builtin of the same name.

# In the order of their codes, each with the type that holds it in a graph.
_TYPES: dict[str, str | np.dtype] = {
    "FLOAT32": "float32", "FLOAT16": "float16", "INT32": "int32", "UINT8": "uint8", "INT64": "int64",
    "STRING": STRING, "BOOL": "bool", "INT16": "int16", "COMPLEX64": "complex64", "INT8": "int8",
    "FLOAT64": "float64", "COMPLEX128": "complex128", "UINT64": "uint64", "RESOURCE": RESOURCE,
    "VARIANT": VARIANT, "UINT32": "uint32", "UINT16": "uint16", "INT4": "int8", "BFLOAT16": "float32",
    "INT2": "int8", "UINT4": "uint8",
}  # fmt: skip
TYPES: dict[str, np.dtype] = {name: np.dtype(dtype) for name, dtype in _TYPES.items()}

_REFUSED_TYPES = ["FLOAT8_E4M3FN", "FLOAT8_E5M2"]  # Their codes follow the others'.

_ACTIVATION = "fused_activation_function:ActivationFunctionType"
_WINDOW = "padding:Padding stride_w:int stride_h:int"
_DILATION = "dilation_w_factor:int=1 dilation_h_factor:int=1"
_HYBRID = "asymmetric_quantize_inputs:bool"
_BIAS = "quantized_bias_type:TensorType"
_LSTM = f"{_ACTIVATION} cell_clip:float proj_clip:float"
_RESIZE = "align_corners:bool half_pixel_centers:bool"

# Each options table that has fields: its tag in the union, its name, the operators that use it, its fields.
_OPTIONS = [
    (1, "Conv2D", "CONV_2D", f"{_WINDOW} {_ACTIVATION} {_DILATION} {_BIAS}"),
    (2, "DepthwiseConv2D", "DEPTHWISE_CONV_2D", f"{_WINDOW} depth_multiplier:int {_ACTIVATION} {_DILATION}"),
    (4, "LSHProjection", "LSH_PROJECTION", "type:LSHProjectionType"),
    (5, "Pool2D", "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
     f"{_WINDOW} filter_width:int filter_height:int {_ACTIVATION}"),
    (6, "SVDF", "SVDF", f"rank:int {_ACTIVATION} {_HYBRID}"),
    (7, "RNN", "RNN", f"{_ACTIVATION} {_HYBRID}"),
    (8, "FullyConnected", "FULLY_CONNECTED",
     f"{_ACTIVATION} weights_format:FullyConnectedOptionsWeightsFormat keep_num_dims:bool {_HYBRID} {_BIAS} "
     "quant_spec:bytes"),
    (9, "Softmax", "SOFTMAX", "beta:float"),
    (10, "Concatenation", "CONCATENATION", f"axis:int {_ACTIVATION}"),
    (11, "Add", "ADD", f"{_ACTIVATION} pot_scale_int16:bool=1"),
    (12, "L2Norm", "L2_NORMALIZATION", _ACTIVATION),
    (13, "LocalResponseNormalization", "LOCAL_RESPONSE_NORMALIZATION",
     "radius:int bias:float alpha:float beta:float"),
    (14, "LSTM", "LSTM", f"{_LSTM} kernel_type:LSTMKernelType {_HYBRID}"),
    (15, "ResizeBilinear", "RESIZE_BILINEAR", f"- - {_RESIZE}"),
    (17, "Reshape", "RESHAPE", "new_shape:[int]"),
    (18, "SkipGram", "SKIP_GRAM", "ngram_size:int max_skip_size:int include_all_ngrams:bool"),
    (19, "SpaceToDepth", "SPACE_TO_DEPTH", "block_size:int"),
    (20, "EmbeddingLookupSparse", "EMBEDDING_LOOKUP_SPARSE", "combiner:CombinerType"),
    (21, "Mul", "MUL", _ACTIVATION),
    (23, "Gather", "GATHER", "axis:int batch_dims:int"),
    (27, "Reducer", "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL", "keep_dims:bool"),
    (28, "Sub", "SUB", f"{_ACTIVATION} pot_scale_int16:bool=1"),
    (29, "Div", "DIV", _ACTIVATION),
    (30, "Squeeze", "SQUEEZE", "squeeze_dims:[int]"),
    (31, "SequenceRNN", "UNIDIRECTIONAL_SEQUENCE_RNN", f"time_major:bool {_ACTIVATION} {_HYBRID}"),
    (32, "StridedSlice", "STRIDED_SLICE",
     "begin_mask:int end_mask:int ellipsis_mask:int new_axis_mask:int shrink_axis_mask:int offset:bool"),
    (35, "Split", "SPLIT", "num_splits:int"),
    (37, "Cast", "CAST", "in_data_type:TensorType out_data_type:TensorType"),
    (40, "ArgMax", "ARG_MAX", "output_type:TensorType"),
    (49, "TransposeConv", "TRANSPOSE_CONV", f"{_WINDOW} {_ACTIVATION} {_BIAS}"),
    (50, "SparseToDense", "SPARSE_TO_DENSE", "validate_indices:bool"),
    (55, "Shape", "SHAPE", "out_type:TensorType"),
    (57, "ArgMin", "ARG_MIN", "output_type:TensorType"),
    (58, "FakeQuant", "FAKE_QUANT", "min:float max:float num_bits:int narrow_range:bool"),
    (59, "Pack", "PACK", "values_count:int axis:int"),
    (61, "OneHot", "ONE_HOT", "axis:int"),
    (64, "Unpack", "UNPACK", "num:int axis:int"),
    (69, "BidirectionalSequenceLSTM", "BIDIRECTIONAL_SEQUENCE_LSTM",
     f"{_LSTM} merge_outputs:bool time_major:bool=1 {_HYBRID}"),
    (70, "BidirectionalSequenceRNN", "BIDIRECTIONAL_SEQUENCE_RNN",
     f"time_major:bool {_ACTIVATION} merge_outputs:bool {_HYBRID}"),
    (71, "UnidirectionalSequenceLSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM",
     f"{_LSTM} time_major:bool {_HYBRID} diagonal_recurrent_tensors:bool"),
    (74, "ResizeNearestNeighbor", "RESIZE_NEAREST_NEIGHBOR", _RESIZE),
    (75, "LeakyRelu", "LEAKY_RELU", "alpha:float"),
    (77, "MirrorPad", "MIRROR_PAD", "mode:MirrorPadMode"),
    (79, "SplitV", "SPLIT_V", "num_splits:int"),
    (80, "Unique", "UNIQUE", "idx_out_type:TensorType=INT32"),
    (87, "ReverseSequence", "REVERSE_SEQUENCE", "seq_dim:int batch_dim:int"),
    (92, "If", "IF", "then_subgraph_index:int else_subgraph_index:int"),
    (93, "While", "WHILE", "cond_subgraph_index:int body_subgraph_index:int"),
    (94, "DepthToSpace", "DEPTH_TO_SPACE", "block_size:int"),
    (101, "BatchMatMul", "BATCH_MATMUL", f"adj_x:bool adj_y:bool {_HYBRID}"),
    (102, "Cumsum", "CUMSUM", "exclusive:bool reverse:bool"),
    (103, "CallOnce", "CALL_ONCE", "init_subgraph_index:int"),
    (106, "Conv3D", "CONV_3D CONV_3D_TRANSPOSE",
     f"padding:Padding stride_d:int stride_w:int stride_h:int {_ACTIVATION} "
     f"dilation_d_factor:int=1 {_DILATION}"),
    (107, "Hashtable", "HASHTABLE", "table_id:int key_dtype:TensorType value_dtype:TensorType"),
    (111, "VarHandle", "VAR_HANDLE", "container:string shared_name:string"),
    (114, "Random", "RANDOM_STANDARD_NORMAL RANDOM_UNIFORM MULTINOMIAL", "seed:long seed2:long"),
    (115, "Bucketize", "BUCKETIZE", "boundaries:[float]"),
    (116, "Gelu", "GELU", "approximate:bool"),
]  # fmt: skip
_OPTIONS_2 = [
    (7, "StablehloScatter", "STABLEHLO_SCATTER",
     "indices_are_sorted:bool update_window_dims:[long] inserted_window_dims:[long] "
     "scatter_dims_to_operand_dims:[long] index_vector_dim:long unique_indices:bool "
     "update_computation_subgraph_index:int"),
    (10, "StablehloPad", "STABLEHLO_PAD",
     "edge_padding_low:[long] edge_padding_high:[long] interior_padding:[long]"),
    (13, "StablehloReduceWindow", "STABLEHLO_REDUCE_WINDOW",
     "window_dimensions:[long] window_strides:[long] base_dilations:[long] window_dilations:[long] "
     "padding:[long] body_subgraph_index:int"),
    (16, "StablehloGather", "STABLEHLO_GATHER",
     "offset_dims:[long] collapsed_slice_dims:[long] start_index_map:[long] index_vector_dim:long "
     "slice_sizes:[long] indices_are_sorted:bool"),
    (19, "StablehloRngBitGenerator", "STABLEHLO_RNG_BIT_GENERATOR", "algorithm:RngAlgorithm"),
    (20, "ReduceWindow", "REDUCE_WINDOW", "reduce_function:ReduceWindowFunction"),
    (21, "StableHLOComposite", "STABLEHLO_COMPOSITE",
     "name:string decomposition_subgraph_index:int composite_attributes:bytes "
     "composite_attributes_format:CustomOptionsFormat version:int"),
    (23, "StablehloCase", "STABLEHLO_CASE", "branch_subgraph_indices:[int]"),
]  # fmt: skip
# The last tag of each union of options. Those that are missing above have no fields, or belong to operators
# whose options atoll does not read.
LAST_TAGS = {"builtin_options": 126, "builtin_options_2": 23}
REFUSED_OPTIONS = ("quant_spec",)  # It names a scheme of quantization that overrides the tensors' own.

# For each operator that has options, the Operator field that holds them and their table.
OPTIONS = {
    operator: (field, f"{table}Options")
    for field, rows in (("builtin_options", _OPTIONS), ("builtin_options_2", _OPTIONS_2))
    for _, table, operators, _ in rows
    for operator in operators.split()
}

_STRUCTURE = {
    "Model": "version:uint operator_codes:[OperatorCode] subgraphs:[SubGraph] description:string "
    "buffers:[Buffer] - metadata:[Metadata] signature_defs:[SignatureDef] - -",
    "OperatorCode": "deprecated_builtin_code:byte custom_code:string version:int=1 builtin_code:int",
    "SubGraph": "tensors:[Tensor] inputs:[int] outputs:[int] operators:[Operator] name:string -",
    "Tensor": "shape:[int] type:TensorType buffer:uint name:string quantization:QuantizationParameters "
    "is_variable:bool sparsity:SparsityParameters shape_signature:[int] has_rank:bool - "
    "external_buffer:uint",
    "QuantizationParameters": "- - scale:[float] zero_point:[long] details:QuantizationDetails "
    "quantized_dimension:int",
    "CustomQuantization": "-",
    "MultiAxisQuantization": "- - - -",
    "BlockwiseQuantization": "scales:int zero_points:int block_size:int block_shape:[int]",
    "SparsityParameters": "traversal_order:[int] block_map:[int] dim_metadata:[DimensionMetadata]",
    "DimensionMetadata": "format:DimensionType dense_size:int array_segments:SparseIndexVector "
    "array_indices:SparseIndexVector",
    "Int32Vector": "values:[int]",
    "Uint16Vector": "values:[ushort]",
    "Uint8Vector": "values:[ubyte]",
    "Operator": "opcode_index:uint inputs:[int] outputs:[int] builtin_options:BuiltinOptions "
    "custom_options:bytes custom_options_format:CustomOptionsFormat - intermediates:[int] "
    "large_custom_options_offset:ulong large_custom_options_size:ulong "
    "builtin_options_2:BuiltinOptions2 -",
    "Buffer": "data:bytes offset:ulong size:ulong",
    "Metadata": "name:string buffer:uint",
    "SignatureDef": "inputs:[TensorMap] outputs:[TensorMap] signature_key:string - subgraph_index:uint",
    "TensorMap": "name:string tensor_index:uint",
}

SCHEMA = Schema(
    tables=_STRUCTURE | {f"{table}Options": fields for _, table, _, fields in _OPTIONS + _OPTIONS_2},
    enums={
        "TensorType": [*TYPES, *_REFUSED_TYPES],
        "CustomOptionsFormat": ["FLEXBUFFERS"],
        "Padding": ["SAME", "VALID"],
        "ActivationFunctionType": ["NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT"],
        "LSHProjectionType": ["UNKNOWN", "SPARSE", "DENSE"],
        "FullyConnectedOptionsWeightsFormat": ["DEFAULT", "SHUFFLED4x16INT8"],
        "LSTMKernelType": ["FULL", "BASIC"],
        "CombinerType": ["SUM", "MEAN", "SQRTN"],
        "MirrorPadMode": ["REFLECT", "SYMMETRIC"],
        "RngAlgorithm": ["DEFAULT", "PHILOX", "THREEFRY"],
        "DimensionType": ["DENSE", "SPARSE_CSR"],
        "ReduceWindowFunction": ["UNSUPPORTED", "ADD", "MUL", "MINIMUM", "MAXIMUM", "ALL", "ANY"],
    },
    unions={
        "BuiltinOptions": {tag: f"{table}Options" for tag, table, _, _ in _OPTIONS},
        "BuiltinOptions2": {tag: f"{table}Options" for tag, table, _, _ in _OPTIONS_2},
        "QuantizationDetails": {
            1: "CustomQuantization",
            2: "BlockwiseQuantization",
            3: "MultiAxisQuantization",
        },
        "SparseIndexVector": {1: "Int32Vector", 2: "Uint16Vector", 3: "Uint8Vector"},
    },
    wide=["ReduceWindowFunction"],
    closed=_STRUCTURE,  # Options are checked with their node, so that a refusal can name it.
)

COMPRESSION = "COMPRESSION_METADATA"  # The entry by which LiteRT for Microcontrollers makes weights indices.
MAXIMA = "atoll.maxima"  # The metadata entry that bounds dynamic dimensions, which the schema cannot.
