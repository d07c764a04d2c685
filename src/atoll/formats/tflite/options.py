"""What a file says of a node beside its tensors, and whether atoll knows all of it."""

from __future__ import annotations

import numpy as np

from atoll.errors import ModelError
from atoll.formats.flatbuffer import NO_MEMBER, UNKNOWN_SLOTS, UNKNOWN_TAG, Record, unknown
from atoll.formats.tflite import schema
from atoll.graph import Node

# The newest version of each operator whose meaning is known, where that is not 1. A converter raises the
# version when a node needs more than older runtimes do, which may show nowhere else in the file.
_NEWEST = {
    2: "COS DEPTH_TO_SPACE DIV EXP FAKE_QUANT FLOOR_MOD L2_NORMALIZATION LEAKY_RELU LESS_EQUAL LOG "
       "LOG_SOFTMAX RANGE REDUCE_PROD SELECT_V2 SIGN SIN SPACE_TO_DEPTH SQRT SQUARED_DIFFERENCE SQUEEZE "
       "SUM WHERE",
    3: "ARG_MAX ARG_MIN AVERAGE_POOL_2D BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN FLOOR_DIV "
       "GELU GREATER GREATER_EQUAL LESS LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD REDUCE_MAX REDUCE_MIN RELU "
       "RELU6 RNN RSQRT SPARSE_TO_DENSE SPLIT_V TANH TILE TOPK_V2 UNIDIRECTIONAL_SEQUENCE_RNN",
    4: "BATCH_TO_SPACE_ND LSTM MAXIMUM MINIMUM NOT_EQUAL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 "
       "SELECT SOFTMAX SPACE_TO_BATCH_ND SVDF UNIDIRECTIONAL_SEQUENCE_LSTM",
    5: "ABS BATCH_MATMUL BROADCAST_TO EQUAL FILL PACK SPLIT SUB TRANSPOSE_CONV",
    6: "ADD DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP GATHER_ND PAD PADV2 QUANTIZE UNPACK",
    7: "CONCATENATION DEPTHWISE_CONV_2D",
    8: "CONV_2D GATHER MUL SLICE STRIDED_SLICE",
    9: "TRANSPOSE",
    10: "CAST DEQUANTIZE",
    17: "FULLY_CONNECTED",
}  # fmt: skip
NEWEST_VERSIONS = {name: version for version, names in _NEWEST.items() for name in names.split()}
# The StableHLO operators that are known to have no options.
_PLAIN = ("ADD", "AND", "MAXIMUM", "MINIMUM", "MULTIPLY", "OR", "SHIFT_LEFT")


def is_opaque(operator: str) -> bool:
    """Whether this builtin's options are left unread. Its nodes can be listed, but neither run nor saved."""
    unread = operator.startswith(("STABLEHLO_", "BUILTIN_")) or operator in ("CALL", "CONCAT_EMBEDDINGS")
    return unread and operator not in schema.OPTIONS and operator.removeprefix("STABLEHLO_") not in _PLAIN


def dtype(kind: str, owner: str) -> np.dtype:
    if kind not in schema.TYPES:
        raise unknown(f"{owner} has the type {kind}")
    return schema.TYPES[kind]


def check_version(operator: str, version: int, where: str) -> None:
    newest = NEWEST_VERSIONS.get(operator, 1)
    if 0 <= version <= newest or is_opaque(operator):
        return
    if operator not in schema.CODES:
        from atoll.operators.custom import UserOperator
        from atoll.operators.registry import OPERATORS

        if operator not in OPERATORS or isinstance(OPERATORS[operator], UserOperator):
            return  # Its versions are for whoever registers it to know.
    raise unknown(f"{where} has version {version}, past {newest}")


def stored(operator: str, record: Record, where: str) -> tuple[str, Record]:
    """A builtin node's table of options and its fields. As in LiteRT, another operator's count as none."""
    if is_opaque(operator):
        return NO_MEMBER
    for union, last in schema.LAST_TAGS.items():
        table, fields = record[union] or NO_MEMBER
        if fields.get(UNKNOWN_TAG, 0) > last:
            raise unknown(f"{where} has {union} of type {fields[UNKNOWN_TAG]}")
        if UNKNOWN_SLOTS in fields:
            raise unknown(f"{where} has field {fields[UNKNOWN_SLOTS][0]} of {table or f'its {union}'}")
        for name in schema.REFUSED_OPTIONS:
            if fields.get(name):
                raise unknown(f"{where} has a {name}")
    union, wanted = schema.OPTIONS.get(operator, ("", ""))
    table, fields = record.get(union) or NO_MEMBER
    if table != wanted:
        return NO_MEMBER
    return table, {name: None if name in schema.REFUSED_OPTIONS else value for name, value in fields.items()}


def implied(node: Node) -> dict[str, int | np.dtype]:
    """Options that repeat what the node's tensors say. atoll goes by the tensors, and LiteRT by these."""
    if not node.outputs:
        return {}
    return {
        **dict.fromkeys(("output_type", "out_type", "idx_out_type"), node.outputs[-1].dtype),
        **dict.fromkeys(("num_splits", "num"), len(node.outputs)),
        "values_count": len(node.inputs),
    }


def check_implied(node: Node, where: str) -> None:
    for name, value in implied(node).items():
        given = node.attributes.get(name, value)
        unset = np.float32 if isinstance(value, np.dtype) else 0
        if given not in (value, unset):
            raise ModelError(
                f"the file is damaged: {where} has the {name} {given}, but its tensors say {value}"
            )
