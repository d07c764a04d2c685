"""Each thing that a file can say is read, refused by name, or unable to change an answer."""

import collections
import functools
import inspect
import re

import numpy as np
import pytest
from flatbuffers import flexbuffers

import atoll
from atoll.formats.flatbuffer import Schema
from atoll.formats.tflite import options, read, schema, write
from atoll.formats.tflite.schema import BUILTINS, CODES, IDENTIFIER, OPTIONS, SCHEMA
from tests.formats.support import decode, encode, in_atoll, interpreter
from tests.formats.test_reader import SPARSE, dense, main, sparse
from tests.formats.test_schema import generated, members
from tests.operators import test_recurrent as recurrent
from tests.operators.cases import CASES
from tests.operators.test_detection import detector
from tests.running import noise, on_reference

NOTE = "a note for tools, which no kernel of LiteRT's reads"
NOT_READ = {
    "Model.metadata_buffer": NOTE,
    "Model.external_buffer_groups": "only a tensor's external_buffer leads here, and that is refused",
    "Model.external_buffers": "only a tensor's external_buffer leads here, and that is refused",
    "SubGraph.debug_metadata_index": NOTE,
    "Operator.debug_metadata_index": NOTE,
    "Operator.mutating_variable_inputs": NOTE,
    "Tensor.variant_tensors": NOTE,
    "QuantizationParameters.min": NOTE,
    "QuantizationParameters.max": NOTE,
}
BELOW_NOT_READ = {"ExternalBuffer", "ExternalBufferGroup", "VariantSubType"}
REFUSED_WHOLE = {"CustomQuantization", "MultiAxisQuantization"}

ROUNDING = "it chooses how LiteRT rounds on the way to the same real result, and atoll has one rule for that"
NOT_USED = {
    "asymmetric_quantize_inputs": ROUNDING,
    "pot_scale_int16": ROUNDING,
    "quantized_bias_type": "it chooses the width of LiteRT's sums, and atoll's never overflow",
    "in_data_type": "LiteRT goes by the tensor's type too",
    "out_data_type": "LiteRT goes by the tensor's type too",
    "depth_multiplier": "converters often leave it wrong, and LiteRT's kernels go by the shapes too",
    "validate_indices": "atoll always checks that indices are in range",
    "diagonal_recurrent_tensors": "LiteRT goes by the weights' rank too",
}


def litert_fields():
    """Each table's fields by slot, from the functions that LiteRT's bindings build them with."""
    pattern = r"def (\w+)Add(\w+)\(builder, \w+\):\s+builder.Prepend\w+Slot\((\d+),"
    tables = collections.defaultdict(dict)
    for table, name, slot in re.findall(pattern, inspect.getsource(generated)):
        tables[table][int(slot)] = re.sub(r"(?<=.)(?=[A-Z])|(?<=Options)(?=2)", "_", name).lower()
    return tables


def test_every_field_of_literts_schema_is_accounted_for():
    tables, skipped = litert_fields(), set()
    assert len(tables) > 90
    for table, fields in tables.items():
        if table in BELOW_NOT_READ | REFUSED_WHOLE:
            continue
        if table not in SCHEMA.tables:
            assert table in ("CallOptions", "ConcatEmbeddingsOptions") or table.startswith("Stablehlo")
            continue
        ours = {field.slot: field.name for field in SCHEMA.fields(table)}
        ours |= {f.slot - 1: f"{f.name}_type" for f in SCHEMA.fields(table) if f.kind in SCHEMA.unions}
        assert ours.items() <= fields.items()
        assert SCHEMA.slots(table) == max(fields) + 1, table
        skipped |= {f"{table}.{name}" for slot, name in fields.items() if slot not in ours}
    assert skipped == set(NOT_READ)


def test_every_enum_and_union_of_literts_schema_is_whole():
    for name, ours in {**SCHEMA.enums, "BuiltinOperator": BUILTINS}.items():
        assert set(ours) == set(members(name))
    for name in ("QuantizationDetails", "SparseIndexVector"):
        assert {"NONE", *SCHEMA.unions[name].values()} == set(members(name))
    last = [max(members(name).values()) for name in ("BuiltinOptions", "BuiltinOptions2")]
    assert last == list(schema.LAST_TAGS.values())


def changed(field, value):
    """Other values for a field of options."""
    if field.kind in SCHEMA.enums:
        return [member for member in SCHEMA.enums[field.kind] if member not in (value, "FLOAT32")][:2]
    if field.kind == "bool":
        return [not value]
    if field.kind in ("int", "float"):
        return [value + 1, value + 2 if field.kind == "int" else 0.001]
    return [b"other" if field.kind == "bytes" else [7]]


def outcome(record, feeds):
    try:
        net = on_reference(encode(record))
        return [(y.shape, y.dtype, y.tobytes()) for _ in range(2) for y in net.run(*feeds)]
    except (atoll.ModelError, atoll.InputError):
        return "refused"


def matters(field, operator, model, feeds):
    record, (union, table) = decode(model), OPTIONS[operator]
    wanted = outcome(record, feeds)
    assert wanted != "refused"
    [node] = main(record)["operators"]
    node[union] = node[union] or (table, {})
    for value in changed(field, node[union][1].get(field.name)):
        node[union][1][field.name] = value
        if outcome(record, feeds) != wanted:
            return True
    return False


def simple_cell(operator, steps=None):
    m = recurrent.Model("float", steps)
    return m.build(m.node(operator, m.x, *recurrent.rnn_inputs(m)))


def svdf():
    m = recurrent.Model("float")
    inputs = m.weights(4, recurrent.DEPTH), m.weights(4, 3), m.bias(4), m.variable((recurrent.BATCH, 12))
    return m.build(m.node("SVDF", m.x, *inputs, rank=1))


def two_way_lstm():
    m = recurrent.Model("float", 3)
    forward, backward = (m.lstm_inputs(projection=True) for _ in range(2))
    inputs = m.x, *forward[0], *backward[0], *forward[1], *backward[1], *[None] * 9
    given = {"time_major": False, "cell_clip": 0.3, "proj_clip": 0.06, "fused_activation_function": "TANH"}
    return m.build(m.several("BIDIRECTIONAL_SEQUENCE_LSTM", *inputs, outputs=[{}, {}], **given))


RECURRENT = {
    "RNN": lambda: simple_cell("RNN"),
    "UNIDIRECTIONAL_SEQUENCE_RNN": lambda: simple_cell("UNIDIRECTIONAL_SEQUENCE_RNN", 3),
    "SVDF": svdf,
    "LSTM": lambda: recurrent.lstm("float", projection=True),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lambda: recurrent.lstm("float", 3, projection=True),
    "BIDIRECTIONAL_SEQUENCE_RNN": lambda: recurrent.bidirectional("RNN", "float", True, False, None),
    "BIDIRECTIONAL_SEQUENCE_LSTM": two_way_lstm,
}


def examples(operator):
    if operator in RECURRENT:
        graph = RECURRENT[operator]()
        yield graph, noise(graph)
    yield from ((case.model(), case.feeds) for case in CASES if case.operator == operator)


@pytest.mark.parametrize("operator", sorted(OPTIONS.keys() & {*RECURRENT, *(c.operator for c in CASES)}))
def test_every_option_changes_the_result_or_is_refused(operator):
    for field in SCHEMA.fields(OPTIONS[operator][1]):
        if field.name not in NOT_USED:
            assert any(matters(field, operator, *example) for example in examples(operator)), field.name


@functools.cache
def newer(table):
    """A schema in which this table has one more field."""
    tables = {**SCHEMA.tables, table: SCHEMA.tables[table] + " novelty:int"}
    return Schema(tables, SCHEMA.enums, SCHEMA.unions)


def everything():
    """A model that has each table of the file's structure, and one record of each."""
    record = decode(sparse(*SPARSE["rows"][:3], 3))
    graph, tensor = main(record), main(record)["tensors"][0]
    level = tensor["sparsity"]["dim_metadata"][1]
    graph["tensors"][1]["quantization"] = {}
    record["metadata"] = [{"name": "note"}]
    record["signature_defs"] = [{"outputs": [{"name": "y", "tensor_index": 1}]}]
    return record, {
        "Model": record,
        "OperatorCode": record["operator_codes"][0],
        "SubGraph": graph,
        "Tensor": tensor,
        "QuantizationParameters": graph["tensors"][1]["quantization"],
        "SparsityParameters": tensor["sparsity"],
        "DimensionMetadata": level,
        "Uint8Vector": level["array_indices"][1],
        "Operator": graph["operators"][0],
        "Buffer": record["buffers"][1],
        "Metadata": record["metadata"][0],
        "SignatureDef": record["signature_defs"][0],
        "TensorMap": record["signature_defs"][0]["outputs"][0],
    }


@pytest.mark.parametrize("table", everything()[1])
def test_a_newer_field_is_refused_unless_it_is_left_out(table):
    record, parts = everything()
    read(newer(table).encode(record, "Model", IDENTIFIER))
    parts[table]["novelty"] = 1
    with pytest.raises(atoll.ModelError, match=f"field {SCHEMA.slots(table)} of the table {table},"):
        read(newer(table).encode(record, "Model", IDENTIFIER))


def with_options(operator, union, tag, fields):
    """A node with a table of options whose slots all hold ints."""
    record = dense()
    record["operator_codes"] = [{"builtin_code": CODES[operator]}]
    main(record)["operators"][0].update({"builtin_options": None, union: ("Other", {"novelty": 1})})
    unions = {**SCHEMA.unions, "BuiltinOptions": {tag: "Other"}, "BuiltinOptions2": {tag: "Other"}}
    return Schema({**SCHEMA.tables, "Other": fields}, SCHEMA.enums, unions).encode(
        record, "Model", IDENTIFIER
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("FULLY_CONNECTED", "builtin_options", 8, "- " * 6 + "novelty:int"), "6 of FullyConnectedOptions"),
        (("EXP", "builtin_options", 33, "novelty:int"), "field 0 of its builtin_options"),
        (("DILATE", "builtin_options_2", 18, "- novelty:int"), "field 1 of its builtin_options_2"),
        (("ADD", "builtin_options", 127, ""), "builtin_options of type 127"),
        (("ADD", "builtin_options_2", 24, ""), "builtin_options_2 of type 24"),
    ],
)
def test_newer_options_are_refused_with_their_node(arguments, message):
    with pytest.raises(atoll.ModelError, match=rf"node 0 \({arguments[0]}\) has .*{message}"):
        read(with_options(*arguments))


def test_a_newer_member_of_an_enum_is_refused():
    record = dense()
    fields(record)["fused_activation_function"] = "SWISH"
    enums = {**SCHEMA.enums, "ActivationFunctionType": [*SCHEMA.enums["ActivationFunctionType"], "SWISH"]}
    with pytest.raises(atoll.ModelError, match=r"Type 6 as FullyConnectedOptions\.fused_activation_function"):
        read(Schema(SCHEMA.tables, enums, SCHEMA.unions).encode(record, "Model", IDENTIFIER))


@pytest.mark.parametrize("operator", ["CALL", "CONCAT_EMBEDDINGS", "STABLEHLO_SORT"])
def test_an_operator_whose_options_are_unread_is_listed_but_neither_run_nor_saved(operator):
    graph = read(with_options(operator, "builtin_options", 16, "novelty:int"))
    assert graph.nodes[0].operator == operator
    for use in (write, in_atoll):
        with pytest.raises(atoll.ModelError, match=operator):
            use(graph)


def weights(record):
    return main(record)["tensors"][1]


def fields(record):
    return main(record)["operators"][0]["builtin_options"][1]


def quantized(scheme, **details):
    return lambda record: weights(record).update(quantization={"details": (scheme, details)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: fields(r).update(quant_spec=bytes(flexbuffers.Dumps({"spec": "a4w2"}))), "quant_spec"),
        (lambda r: weights(r).update(type="FLOAT8_E5M2"), "type FLOAT8_E5M2"),
        (lambda r: fields(r).update(quantized_bias_type="FLOAT8_E5M2"), "quantized_bias_type of node 0"),
        (lambda r: main(r)["tensors"][0].update(sparsity={}), "sparsity"),
        (lambda r: r.update(metadata=[{"name": "COMPRESSION_METADATA"}]), "COMPRESSION_METADATA"),
        (quantized("BlockwiseQuantization", block_shape=[2, 2]), "blocks of .2, 2. that do not fit"),
        *((quantized(scheme), scheme) for scheme in sorted(REFUSED_WHOLE)),
    ],
)
def test_what_changes_the_meaning_of_values_is_refused(change, message):
    record = dense()
    change(record)
    with pytest.raises(atoll.ModelError, match=message):
        read(encode(record))


def test_an_empty_quant_spec_is_none():
    record = dense()
    fields(record)["quant_spec"] = b""
    assert write(read(encode(record))) == write(read(encode(dense())))


def litert_runs(operator, version):
    code = {"builtin_code": CODES[operator], "version": version}
    graph = {"tensors": [], "inputs": [], "outputs": [], "operators": []}
    try:
        interpreter(encode({"version": 3, "buffers": [{}], "operator_codes": [code], "subgraphs": [graph]}))
    except ValueError:
        return False
    return True


def test_the_newest_versions_are_literts():
    for operator in set(BUILTINS) - {"CUSTOM"}:
        newest = options.NEWEST_VERSIONS.get(operator, 1)
        assert not litert_runs(operator, newest + 1), operator
        assert newest == 1 or litert_runs(operator, newest), operator


@pytest.mark.parametrize(
    ("code", "newest"),
    [
        ({"builtin_code": CODES["FULLY_CONNECTED"]}, 17),
        ({"builtin_code": CODES["FLOOR"]}, 1),
        ({"builtin_code": CODES["CUSTOM"], "custom_code": "MaxUnpooling2D"}, 1),
    ],
)
def test_a_newer_version_is_refused(code, newest):
    assert (
        newest in read(encode({**dense(), "operator_codes": [{**code, "version": newest}]})).versions.values()
    )
    with pytest.raises(atoll.ModelError, match=f"has version {newest + 1}"):
        read(encode({**dense(), "operator_codes": [{**code, "version": newest + 1}]}))


def test_versions_of_unused_operators_and_of_other_peoples_are_let_be():
    record = dense()
    record["operator_codes"] = [
        {"builtin_code": CODES["CUSTOM"], "custom_code": "Theirs", "version": 5},
        {"builtin_code": CODES["ADD"], "version": 99},
    ]
    assert 5 in read(write(read(encode(record)))).versions.values()


def test_a_detector_takes_tensorflows_notes_but_no_unknown_option():
    anchors, notes = np.ones((4, 4)), {"_output_quantized": True, "_output_types": [1, 1, 1, 1], "device": ""}
    assert len(detector(anchors, 2, **notes).outputs) == 4
    with pytest.raises(atoll.ModelError, match="soft_nms_sigma"):
        detector(anchors, 2, soft_nms_sigma=0.5)
