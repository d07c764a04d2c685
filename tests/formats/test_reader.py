import struct

import numpy as np
import pytest

import atoll
from atoll.formats.tflite import read, write
from atoll.formats.tflite.schema import CODES
from tests import corpus
from tests.formats.support import decode, encode, in_atoll, in_both, in_litert, interpreter, noise

X = noise((1, 32))


def numbered(model):
    """The tensors of the main graph, in the order of the file."""
    return model.numbered[model]


def dense(weights=None):
    """The record of one FULLY_CONNECTED, whose tensors are input, weights, bias and output."""
    b = atoll.Builder()
    weights = noise((4, 32), seed=1) if weights is None else weights
    return decode(b.build(b.fully_connected(b.input("x", (1, 32)), weights)))


def main(record):
    return record["subgraphs"][0]


def store(record, index, data, **fields):
    """Give a tensor other bytes and fields."""
    record["buffers"].append({"data": bytes(data)})
    main(record)["tensors"][index].update(buffer=len(record["buffers"]) - 1, **fields)


def unary(operator, tensor, data, **output):
    """A model with no input, whose one node reads a constant."""
    return {
        "version": 3,
        "operator_codes": [{"builtin_code": CODES[operator]}],
        "buffers": [{}, {"data": bytes(data)}],
        "subgraphs": [
            {
                "tensors": [{**tensor, "buffer": 1}, {"shape": tensor["shape"], **output}],
                "inputs": [],
                "outputs": [1],
                "operators": [{"inputs": [0], "outputs": [1]}],
            }
        ],
    }


@pytest.mark.parametrize("name", corpus.cpu_models())
def test_corpus_models_are_read_as_litert_reads_them(name):
    data = corpus.model(name).read_bytes()
    graph, runner = read(data), interpreter(data)
    for detail in runner.get_tensor_details():
        tensor, parameters = numbered(graph)[detail["index"]], detail["quantization_parameters"]
        assert (tensor.name, tensor.dtype) == (detail["name"], detail["dtype"])
        assert (tensor.signature or tensor.shape) == tuple(detail["shape_signature"])
        assert (tensor.quantization.scales if tensor.quantization else ()) == tuple(parameters["scales"])
    ours = {key: (sorted(s.inputs), sorted(s.outputs)) for key, s in graph.signatures.items()}
    assert ours == {
        k: (sorted(s["inputs"]), sorted(s["outputs"])) for k, s in runner.get_signature_list().items()
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\x1c\0\0\0TFL3", "cut short"),
        (b"\x1c\0", "not a .tflite"),
        (b"\x89PNG\r\n\x1a\n", "PNG image"),
        (b"version https://git-lfs", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
        (encode({"version": 3}), "no graph"),
        (encode({"version": 2}), "schema version 2"),
    ],
)
def test_a_file_that_is_no_model_gives_one_clear_error(tmp_path, content, message):
    path = tmp_path / "model.tflite"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(atoll.ModelError, match=f"model.tflite.*{message}"):
        atoll.load(path)


def test_a_folder_and_an_endless_file_are_refused(tmp_path):
    with pytest.raises(atoll.ModelError, match="directory"):
        atoll.load(tmp_path)
    with pytest.raises(atoll.ModelError, match="lacks the mark"):
        atoll.load("/dev/zero")


def test_a_file_cut_anywhere_is_refused():
    data = encode(dense())
    for size in range(len(data.rstrip(b"\0"))):
        with pytest.raises(atoll.ModelError):
            read(data[:size])


def test_constants_are_read_only_views_unless_unaligned():
    data = bytearray(encode(dense()))
    weights = numbered(read(data))[1].data
    assert np.shares_memory(weights, np.frombuffer(data, np.uint8)) and not weights.flags.writeable
    shifted = numbered(read(memoryview(b"\0" + data)[1:]))[1].data
    assert shifted.flags.aligned and (shifted == weights).all()
    assert not np.shares_memory(numbered(atoll.load(data))[1].data, np.frombuffer(data, np.uint8))


def test_custom_options_may_follow_the_flatbuffer():
    record = dense()
    record["operator_codes"] = [{"builtin_code": CODES["CUSTOM"], "custom_code": "Mine"}]
    main(record)["operators"][0].update(large_custom_options_offset=4096, large_custom_options_size=3)
    assert read(encode(record).ljust(4096, b"\0") + b"abc").nodes[0].attributes == {"custom_options": b"abc"}
    with pytest.raises(atoll.ModelError, match="cut short"):
        read(encode(record))


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ({"deprecated_builtin_code": 9}, "FULLY_CONNECTED"),
        ({"deprecated_builtin_code": 127, "builtin_code": 150}, "GELU"),
        ({"builtin_code": 999}, "BUILTIN_999"),
        ({"builtin_code": 32, "custom_code": "FlexErf"}, "FlexErf"),
        ({"builtin_code": 32, "custom_code": "ADD"}, "CUSTOM:ADD"),
        ({"builtin_code": 32, "custom_code": "a\x1b[2J"}, "a\\x1b[2J"),
    ],
)
def test_every_operator_gets_a_name(code, name):
    assert read(encode({**dense(), "operator_codes": [code]})).nodes[0].operator == name


def test_what_old_converters_leave_out_or_leave_in_changes_nothing():
    record = dense()
    [wanted] = in_atoll(encode(record), X)
    main(record)["operators"][0].update(builtin_options=None, inputs=[0, 1, -1])
    main(record)["tensors"][0]["quantization"] = {"scale": [], "zero_point": [0]}
    main(record)["tensors"][3]["quantization"] = {"scale": [0.0], "zero_point": [0]}
    store(record, 3, bytes(16), shape=[-1, 4])
    np.testing.assert_array_equal(in_atoll(encode(record), X)[0], wanted)
    assert [tensor.quantization for tensor in numbered(read(encode(record)))] == [None] * 4


@pytest.mark.parametrize(("side", "index"), [("inputs", 1), ("inputs", 9), ("outputs", 9)])
def test_a_stale_signature_is_dropped_and_the_model_runs(side, index):
    record = dense()
    record["signature_defs"][0][side][0]["tensor_index"] = index
    assert read(encode(record)).signatures == {}
    assert in_both(encode(record), X)[0].shape == (1, 4)


def test_a_bias_may_carry_its_filters_axis_and_one_zero_point():
    parameters = {"scale": [1.0, 2.0], "zero_point": [0], "quantized_dimension": 3}
    tensor = {"shape": [2], "type": "INT8", "quantization": parameters}
    assert in_atoll(encode(unary("DEQUANTIZE", tensor, [3, 3])))[0].tolist() == [3, 6]


@pytest.mark.parametrize(
    ("kind", "data", "values"),
    [
        ("INT4", [0x8F, 0x07], [-1, -8, 7]),
        ("UINT4", [0x8F, 0x07], [15, 8, 7]),
        ("INT2", [0b11100100, 0b01], [0, 1, -2, -1, 1]),
        ("BFLOAT16", [0x80, 0x3F, 0x20, 0xC0], [1, -2.5]),
        ("FLOAT16", [0x00, 0x3C, 0x00, 0xC1], [1, -2.5]),
    ],
)
def test_narrow_types_are_widened_and_written_back(kind, data, values):
    graph = read(encode(unary("CAST", {"shape": [len(values)], "type": kind}, data)))
    assert numbered(graph)[0].data.tolist() == values
    record = decode(graph)
    assert (main(record)["tensors"][0]["type"], list(record["buffers"][1]["data"])) == (kind, data)


@pytest.mark.parametrize("kind", ["STRING", "RESOURCE", "VARIANT"])
def test_a_constant_without_numbers_is_read_but_neither_run_nor_written(kind):
    model = encode(unary("HASHTABLE_SIZE", {"shape": [1], "type": kind}, b"text"))
    graph = read(model)
    with pytest.raises(atoll.ModelError, match="HASHTABLE_SIZE"):
        in_atoll(model)
    with pytest.raises(atoll.ModelError, match="cannot write"):
        write(graph)


def test_bools_are_zero_or_one():
    graph = read(encode(unary("CAST", {"shape": [3], "type": "BOOL"}, [0, 1, 255])))
    assert numbered(graph)[0].data.view(np.uint8).tolist() == [0, 1, 1]


def test_four_bit_weights_run_as_in_litert():
    record = dense()
    parameters = {"scale": [0.5, 0.25, 1, 2], "zero_point": [0] * 4}
    store(record, 1, noise(64, "uint8"), type="INT4", quantization=parameters)
    x = np.float32(np.arange(32).reshape(1, 32) == 5)  # Exact in 8 bits, however it is quantized.
    for model in (encode(record), write(read(encode(record)))):
        assert in_both(model, x)[0].any()


def test_weights_quantized_in_blocks_run_as_in_litert():
    b = atoll.Builder()
    record = decode(b.build(b.fully_connected(b.input("x", (1, 64)), np.zeros((4, 64)))))
    details = ("BlockwiseQuantization", {"scales": 4, "zero_points": -1, "block_size": 32})
    store(record, 1, noise(128, "uint8"), type="INT4", quantization={"details": details})
    main(record)["tensors"].append({"shape": [4, 2], "type": "FLOAT16"})
    store(record, 4, np.arange(1, 9, dtype=np.float16) / 8)
    [ours], [theirs] = (run(encode(record), noise((1, 64))) for run in (in_atoll, in_litert))
    np.testing.assert_allclose(ours, theirs, atol=0.02 * np.abs(theirs).max())


def rows(segments, indices):
    vectors = {"array_segments": segments, "array_indices": indices}
    return {"format": "SPARSE_CSR", **{name: ("Uint8Vector", {"values": v}) for name, v in vectors.items()}}


SPARSE = {
    "rows": ([0, 1], [], [{"dense_size": 2}, rows([0, 1, 3], [2, 0, 3])], [[0, 0, 1, 0], [2, 0, 0, 3]]),
    "columns": (
        [1, 0],
        [],
        [{"dense_size": 4}, rows([0, 1, 1, 2, 3], [1, 0, 1])],
        [[0, 0, 2, 0], [1, 0, 0, 3]],
    ),
    "both": ([0, 1], [], [rows([0, 1], [1]), rows([0, 2], [1, 2])], [[0, 0, 0, 0], [0, 1, 2, 0]]),
    "blocks": (
        [0, 1, 2],
        [1],
        [{"dense_size": 2}, rows([0, 1, 2], [1, 0]), {"dense_size": 2}],
        [[0, 0, 1, 2], [3, 4, 0, 0]],
    ),
}


def sparse(order, blocked, levels, count=4, shape=(2, 4)):
    sparsity = {"traversal_order": order, "block_map": blocked, "dim_metadata": levels}
    return encode(
        unary("DENSIFY", {"shape": shape, "sparsity": sparsity}, np.arange(1, count + 1, dtype="f"))
    )


@pytest.mark.parametrize("layout", SPARSE)
def test_sparse_weights_are_expanded_as_in_litert(layout):
    *arguments, wanted = SPARSE[layout]
    model = sparse(*arguments, np.max(wanted))
    for each in (model, write(read(model))):
        assert in_both(each, reference=True)[0].tolist() == wanted


@pytest.mark.parametrize(
    "arguments",
    [
        ([0, 1], [], [{"dense_size": 2}, rows([0, 1, 2], [0, 4])]),
        ([0, 1], [], [{"dense_size": 2}, rows([0, 3, 2], [0, 1])]),
        ([0, 1], [], [{"dense_size": 2}, rows([0, 2], [0, 1])]),
        ([0, 1], [], [{"dense_size": 2}, rows([0, 3, 6], [0, 1, 2] * 2)]),
        ([0, 0], [], [{"dense_size": 2}] * 2),
        ([0, 1, 2], [1], [{"dense_size": 3}] * 3),
        ([0, 1], [], [rows([0, 0], []), rows([0], [])], 0, (20000, 20000)),
    ],
)
def test_sparse_weights_that_do_not_fit_are_refused(arguments):
    with pytest.raises(atoll.ModelError, match=r"do not fit|needs|unpacks to more"):
        read(sparse(*arguments))


DAMAGE = [
    (lambda r: main(r)["operators"][0].update(opcode_index=7), "operator code 7"),
    (lambda r: main(r)["operators"][0].update(inputs=[0, -2]), "tensor -2"),
    (lambda r: main(r).update(outputs=[4]), "tensor 4"),
    (lambda r: main(r)["tensors"][1].update(buffer=99), "buffer 99"),
    (lambda r: main(r)["tensors"][1].update(shape=[5, 32]), "needs 640 bytes"),
    (lambda r: main(r)["tensors"][1].update(external_buffer=1), "another file"),
    (lambda r: main(r)["tensors"][1].update(is_variable=True), "initial value"),
    (lambda r: main(r)["tensors"][3].update(type="INT4"), "only constants"),
    (lambda r: main(r)["tensors"][0].update(shape=[2**31 - 1] * 4), "limit"),
    (lambda r: r["buffers"][1].update(offset=2**63, size=2**63), "cut short"),
    (lambda r: r["operator_codes"][0].update(builtin_code=32, custom_code="a" * 9999), "9,999 characters"),
    (lambda r: r.update(metadata=[{"name": "atoll.maxima", "buffer": 1}]), "unreadable"),
]


@pytest.mark.parametrize(("damage", "message"), DAMAGE)
def test_damage_is_named(damage, message):
    record = dense()
    damage(record)
    with pytest.raises(atoll.ModelError, match=message):
        read(encode(record))


def test_a_subgraph_cannot_call_itself():
    record = dense()
    record["operator_codes"] = [{"builtin_code": CODES["WHILE"]}]
    main(record)["operators"][0]["builtin_options"] = ("WhileOptions", {})
    with pytest.raises(atoll.ModelError, match="calls itself"):
        read(encode(record))


def test_shared_tables_cannot_multiply_the_work():
    record = dense()
    main(record)["tensors"] += [{}] * 2000
    record["subgraphs"] += [{}] * 2000
    data = bytearray(encode(record))
    start = data.index(struct.pack("<I", 2001)) + 4
    [first] = struct.unpack_from("<I", data, start)
    struct.pack_into("<2001I", data, start, *range(first, first - 4 * 2001, -4))  # All point at the first.
    with pytest.raises(atoll.ModelError, match="far more data than it holds"):
        read(data)
