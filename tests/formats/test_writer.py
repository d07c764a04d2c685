import io
import os
import zipfile

import numpy as np
import pytest
from flatbuffers import flexbuffers

import atoll
from atoll.formats.tflite import read, write, writer
from atoll.formats.tflite.saving import SavableModel
from atoll.graph import Node, Tensor
from tests import corpus
from tests.formats.support import decode, in_both, in_litert, interpreter, noise


def results(model):
    """LiteRT's outputs for two steps of each signature, or one of the first graph."""
    runner, found = interpreter(model), []
    runner.allocate_tensors()
    for entry in [runner.get_signature_runner(key) for key in runner.get_signature_list()] or [None]:
        details = entry.get_input_details() if entry else dict(enumerate(runner.get_input_details()))
        # Wider integers are tokens and counts, which must be small.
        inputs = {
            name: np.ones(d["shape"], d["dtype"])
            if d["dtype"] in (np.int32, np.int64)
            else noise(d["shape"], d["dtype"])
            for name, d in details.items()
        }
        if entry:
            found += [array for _ in range(2) for array in entry(**inputs).values()]
        else:
            found += in_litert(model, *inputs.values())
    return found


@pytest.mark.parametrize("name", corpus.cpu_models())
@pytest.mark.slow
def test_litert_gives_the_same_result_for_a_model_written_back(name):
    original = corpus.model(name).read_bytes()
    graph = read(original)
    written = write(graph)
    for before, after in zip(results(original), results(written), strict=True):
        np.testing.assert_array_equal(after, before)
    again = read(written)
    assert (again.metadata, again.attachments) == (graph.metadata, graph.attachments)
    assert [tensor.name for tensor in again.numbered[again]] == [
        tensor.name for tensor in graph.numbered[graph]
    ]
    assert list(again.versions.values()) == list(graph.versions.values())
    assert write(again) == written


def test_conformance_models_keep_their_attributes():
    with zipfile.ZipFile(corpus.shared("conformance", "nnapi-cts.zip")) as archive:
        for name in [name for name in archive.namelist() if name.endswith(".tflite")]:
            before, after = (decode(each) for each in (archive.read(name), read(archive.read(name))))
            for old, new in zip(
                *(each["subgraphs"][0]["operators"] for each in (before, after)), strict=True
            ):
                assert old["inputs"] == new["inputs"], name
                if old["builtin_options"] and old["builtin_options"][0]:
                    assert old["builtin_options"] == new["builtin_options"], name


def test_an_edge_tpu_model_keeps_its_program():
    graph = atoll.load(corpus.model("mobilenet_v1_025_128_uint8_edgetpu"))
    [before], [after] = graph.nodes, read(write(graph)).nodes
    assert (after.operator, after.attributes) == (before.operator, before.attributes)


def test_the_appended_archive_counts_its_offsets_from_the_start_of_the_file():
    written = write(atoll.load(corpus.model("mobilenet_v1_025_128_uint8")))
    archive = zipfile.ZipFile(io.BytesIO(written))
    assert archive.testzip() is None
    assert int.from_bytes(written[-6:-2], "little") == archive.start_dir


def bare(operator="ADD", **attributes):
    x, y = (Tensor(name, (2,), np.dtype("float32")) for name in "xy")
    return SavableModel([x], [y], [Node(operator, [x, x], [y], attributes)])


def test_a_graph_needs_no_more_than_its_nodes():
    assert in_both(bare(), np.float32([1, 2]))[0].tolist() == [2, 4]


def test_a_custom_operators_attributes_become_its_options():
    [node] = read(write(bare("Mine", gain=np.float32(0.5), taps=(1, 2)))).nodes
    assert flexbuffers.Loads(node.attributes["custom_options"]) == {"gain": 0.5, "taps": [1, 2]}


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (bare(stride=2), "cannot say ADD's attribute 'stride'"),
        (bare("Mine", what=object()), "numbers, text or lists"),
        (bare("STABLEHLO_SORT"), "does not support: STABLEHLO_SORT"),
    ],
)
def test_what_cannot_be_stored_is_refused_and_the_old_file_stays(tmp_path, graph, message):
    path = tmp_path / "model.tflite"
    path.write_bytes(b"old")
    with pytest.raises(atoll.ModelError, match=message):
        graph.save(path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_saving_follows_a_link_and_may_replace_the_file_that_was_loaded(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "model.tflite")
    bare().save(tmp_path / "link")
    atoll.load(tmp_path / "link").save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "model.tflite").read_bytes() == write(bare())


def test_saving_keeps_a_file_private_and_a_pipe_a_pipe(tmp_path):
    private, pipe = tmp_path / "private", tmp_path / "pipe"
    private.touch(0o600)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reading:
        for path in (private, pipe):
            bare().save(path)
        assert reading.read() == private.read_bytes() == write(bare())
    assert pipe.is_fifo() and private.stat().st_mode & 0o777 == 0o600


def test_large_constants_follow_the_flatbuffer(monkeypatch):
    monkeypatch.setattr(writer, "INLINE_BYTES", 0)
    b, weights, x = atoll.Builder(), noise((3, 5)), noise((1, 5))
    model = write(b.build(b.fully_connected(b.input("x", x.shape), weights, [1.0] * 3)))
    assert [bool(each["offset"]) for each in decode(model)["buffers"]] == [False, True, True]
    np.testing.assert_allclose(in_both(model, x)[0], x @ weights.T + 1, atol=1e-5)
