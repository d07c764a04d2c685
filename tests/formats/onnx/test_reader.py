"""Files, graphs and functions: what is accepted, and how the rest is refused."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import atoll
from tests.formats.onnx.support import REFERENCE, assert_as_peer, floats, parsed

X, W = floats(2, 40), floats(40, 30)


def layer():
    return parsed("g (float[batch, 40] x) => (float[batch, 30] y) { t = MatMul(x, w)  y = Relu(t) }", w=W)


def check_layer(net):
    np.testing.assert_allclose(net.run(X)[0], np.maximum(X @ W, 0), atol=1e-5)


def refusal(model):
    with pytest.raises(atoll.ModelError) as caught:
        atoll.compile(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, **REFERENCE)
    return str(caught.value)


def with_external_data(folder, location="weights.bin"):
    folder.mkdir()
    onnx.save(layer(), path := folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    return path


def test_ports_and_metadata_are_the_file_s():
    model = parsed("g (float16[n, ?, 3] x, float[1] w) => (float16[n, ?, 3] y) { y = Neg(x) }", w=floats(1))
    helper.set_model_props(model, {"names": "{0: 'cat'}"})
    loaded = atoll.load(model.SerializeToString())
    [x], [y] = loaded.inputs, loaded.outputs
    assert (x.name, x.dtype, x.signature, x.size_names) == ("x", np.float16, (-1, -1, 3), ("n", None, None))
    assert (y.name, y.dtype, loaded.metadata) == ("y", np.float16, {"names": b"{0: 'cat'}"})


def test_a_quantized_output_is_a_plain_integer():
    text = "g (float[3] x) => (uint8[3] y) { y = QuantizeLinear(x, s) }"
    net = assert_as_peer(parsed(text, s=np.float32(0.01)), {"x": floats(3)}, **REFERENCE)
    assert net.outputs[0].scale is None


def test_float16_is_computed_in_float32():
    model = parsed("g (float16[1] x) => (float16[1] y) { s = Mul(x, x)  y = Div(s, x) }")
    assert atoll.compile(model.SerializeToString(), **REFERENCE).run(np.float16([1000]))[0] == 1000


def test_a_loaded_model_compiles_and_pickles_but_is_no_tflite(tmp_path):
    loaded = atoll.load(layer().SerializeToString())
    check_layer(pickle.loads(pickle.dumps(atoll.compile(loaded, **REFERENCE))))
    with pytest.raises(atoll.ModelError, match="ONNX"):
        loaded.save(tmp_path / "model.tflite")


def test_an_inner_tensor_can_be_asked_for():
    net = atoll.compile(layer().SerializeToString(), outputs=["t"], **REFERENCE)
    np.testing.assert_allclose(net.run(X)[0], X @ W, atol=1e-5)


def test_a_warm_start_imports_no_parser(tmp_path):
    onnx.save(layer(), path := tmp_path / "named.anything")
    atoll.compile(path, cache=tmp_path / "cache")
    script = (
        "import atoll, sys; assert atoll.compile(sys.argv[1], cache=sys.argv[2]).from_cache;"
        "assert not {'onnx', 'google.protobuf', 'atoll.formats.onnx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, path, tmp_path / "cache"], check=True)


def test_an_untidy_file_runs():
    """Nodes out of order, a wrong rank, an output that is an input or comes twice, and an unused domain."""
    model = parsed("g (float[2] x) => (float[1, 1, 7] y, float[2] x, float[1] y) { y = Neg(t)  t = Abs(x) }")
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    results = atoll.compile(model.SerializeToString(), **REFERENCE).run(np.float32([1, -2]))
    assert [each.tolist() for each in results] == [[-1, -2], [1, -2], [-1, -2]]


@pytest.mark.parametrize("port", ["float[1, 1, n]", "float[]"])
def test_free_sizes_need_not_fit_their_placeholder(port):
    model = parsed(f"g ({port} x) => (float[] y) {{ y = Conv(x, w) }}", w=floats(2, 1, 5))
    net = assert_as_peer(model, {"x": floats(1, 1, 9)}, {"x": floats(1, 1, 6)}, **REFERENCE)
    with pytest.raises(atoll.InputError, match="too small"):
        net.run(floats(1, 1, 1))


def test_functions_take_attributes_and_call_each_other():
    model = parsed("""
        g (float[3] x) => (float[3] y) { a = local.Twice <slope = 0.5> (x)  y = local.Leak(a) }
        <domain: "local", opset_import: ["" : 18]>
        Leak <slope: float = 0.1> (v) => (r) { r = LeakyRelu <alpha: float = @slope> (v) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Twice <slope> (v) => (r) {
            x = local.Leak <slope: float = @slope> (v)  r = local.Leak <slope: float = @slope> (x)
        }""")
    [y] = atoll.compile(model.SerializeToString(), **REFERENCE).run(np.float32([-4, 0, 2]))
    np.testing.assert_allclose(y, [-0.1, 0, 2], rtol=1e-6)


def test_a_function_that_calls_itself_is_refused():
    text = (
        'g (float[3] x) => (float[3] y) { y = local.F(x) } <domain: "local"> F (v) => (r) { r = local.F(v) }'
    )
    assert "nested" in refusal(parsed(text))


def test_branches_read_values_from_any_outer_graph():
    model = parsed("""g (bool[1, 1] a, bool b, float[3] x) => (float[] y) {
        n = Neg(x)
        y = If(a) <then_branch = t () => (float[] r) {
            r = If(b) <then_branch = tt () => (float[] s) { s = Mul(n, x) },
                       else_branch = te () => (float[] s) { s = Concat <axis = 0> (n, x) }>
        }, else_branch = e () => (float[] r) { r = Identity(n) }>
    }""")
    feeds = [
        {"a": np.array([[a]]), "b": np.array(b), "x": floats(3)} for a in (True, False) for b in (True, False)
    ]
    assert_as_peer(model, *feeds, cache=False)


def test_a_branch_need_not_fit_unless_it_is_taken():
    text = """g (bool c, float[1, 1, 3] x) => (float[] y) {
        y = If(c) <then_branch = t () => (float[] r) { r = Conv(x, w) },
                   else_branch = e () => (float[] r) { r = Neg(x) }>
    }"""
    net = assert_as_peer(
        parsed(text, w=floats(1, 1, 5)), {"c": np.array(False), "x": floats(1, 1, 3)}, cache=False
    )
    with pytest.raises(atoll.InputError, match="shapes do not fit"):
        net.run(np.array(True), floats(1, 1, 3))


@pytest.mark.parametrize("trips", ["count", '""', "three"])
def test_a_loop_carries_states_and_stacks_rows(trips):
    text = f"""g (int64 count, bool go, float[2] x, float limit) => (float[2] last, float[?, 2] rows) {{
        last, rows = Loop({trips}, go, x) <body = b (int64 i, bool c, float[2] s)
        => (bool d, float[2] t, float[2] r) {{
            t = Add(s, x)
            most = ReduceMax <keepdims = 0> (t)
            d = Less(most, limit)
            f = Cast <to = 1> (i)
            r = Mul(t, f)
        }}>
    }}"""
    feed = {"go": np.array(True), "x": np.float32([1, 2])}
    feeds = [
        feed | {"count": np.array(n), "limit": np.array(top, "f4")} for n, top in ((2, 30), (9, 5), (7, 30))
    ]
    assert_as_peer(parsed(text, three=np.int64(3)), *feeds, cache=False)


def test_a_scan_takes_any_axis_in_either_direction():
    model = parsed("""g (float[2] first, float[2, 5] xs, float[2] gain) => (float[2] last, float[2, 5] ys) {
        last, ys = Scan(first, xs) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1],
            body = b (float[2] s, float[2] x) => (float[2] t, float[2] y) { t = Add(s, x)  y = Mul(t, gain) }>
    }""")
    assert_as_peer(model, {"first": floats(2), "xs": floats(2, 5), "gain": -floats(2)}, **REFERENCE)


def test_all_that_is_lacking_is_named_in_one_error():
    message = refusal(
        parsed("""g (float[2] x, string[1] s) => (float[2] y, string[1] t) {
            a = local.Mystery(x)  b = com.microsoft.BeamSearch(a)  c = Relu <novel = 1> (x)
            y = Add(b, c)  t = StringNormalizer(s)
        }""")
    )
    for name in ("local.Mystery", "com.microsoft.BeamSearch", "'novel'", "StringNormalizer", "string"):
        assert name in message


@pytest.mark.parametrize(
    ("text", "opset", "words"),
    [
        ("y = Neg(x)", 999, "opset 999"),
        ("y = Add <broadcast = 1, axis = 0> (x, x)", 6, "attribute"),
        ("y = Neg(nothing)", 18, "nothing gives 'nothing'"),
        ("y = Neg(t)  t = Neg(y)", 18, "depends on itself"),
        ("y = Softmax <axis = 1.5> (x)", 18, "wrong type"),
        ("y = Softmax <axis = 4> (x)", 18, "out of range"),
        ("y = Cast <to = 7> (x)", 18, "declared as float32"),
    ],
)
def test_a_bad_node_is_refused(text, opset, words):
    assert words in refusal(parsed(f"g (float[2] x) => (float[2] y) {{ {text} }}", opset))


def test_damaged_files_say_what_to_do():
    data, short = layer().SerializeToString(), layer()
    short.graph.initializer[0].raw_data = bytes(8)
    assert "cut short" in refusal(data[: len(data) // 2])
    assert "git lfs pull" in refusal(b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    assert "not whole" in refusal(short)


def test_a_huge_sparse_constant_is_refused_before_it_is_made():
    model = parsed("g (float[1] x) => (float[] y) { y = Add(x, w) }")
    values, places = helper.make_tensor("w", TensorProto.FLOAT, [1], [5]), helper.make_tensor("", 7, [1], [1])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [3]))
    assert atoll.compile(model.SerializeToString(), **REFERENCE).run(np.float32([1]))[0].tolist() == [1, 6, 1]
    model.graph.sparse_initializer[0].dims[0] = 2**40
    assert "limit" in refusal(model)


def test_external_data_goes_into_a_package(tmp_path):
    path = with_external_data(tmp_path / "folder")
    check_layer(net := atoll.compile(path, cache=tmp_path / "cache"))
    net.save(tmp_path / "model.atoll")
    assert "path" in refusal(path.read_bytes())
    (weights := path.with_name("weights.bin")).write_bytes(weights.read_bytes()[:-1])
    assert "cut short" in refusal(path)
    weights.unlink()
    assert "missing" in refusal(path)
    check_layer(atoll.compile(tmp_path / "model.atoll", **REFERENCE))


@pytest.mark.parametrize("location", ["../outside.bin", "ABSOLUTE", "link.bin"])
def test_external_data_never_leaves_the_folder(tmp_path, location):
    (outside := tmp_path / "outside.bin").write_bytes(W.tobytes())
    path = with_external_data(tmp_path / "folder", location.replace("ABSOLUTE", str(outside)))
    path.with_name("link.bin").symlink_to(outside)
    assert "outside its folder" in refusal(path)
