"""A source of several files. A .tflite names none, so here each is said to keep a factor in another."""

import io
import os
import pickle

import numpy as np
import pytest

import atoll
from atoll import formats

X = np.float32([1, 2])


@pytest.fixture
def several(tmp_path, monkeypatch):
    def read(data, files, real=formats.read):
        model = real(data, {})
        model.nodes[0].input(1).data = np.frombuffer(files[names[0]], np.float32).reshape(())
        return model

    b = atoll.Builder()
    (folder := tmp_path / "model").mkdir()
    b.build(b.multiply(b.input("x", (None,)), 0.0)).save(folder / "model.tflite")
    np.float32(3).tofile(folder / "factor")
    names = ["factor"]
    monkeypatch.setattr(formats, "companions", lambda data: names)
    monkeypatch.setattr(formats, "read", read)
    return folder / "model.tflite", names


def test_each_file_counts_for_the_cache(several):
    path, _ = several
    nets = [atoll.compile(path), atoll.compile(path)]
    np.float32(5).tofile(path.with_name("factor"))
    nets.append(atoll.compile(path))
    assert [(net.from_cache, net.run(X)[0][0]) for net in nets] == [(False, 3), (True, 3), (False, 5)]


def test_packages_and_pickles_hold_all_the_files(several):
    path, _ = several
    net, file = atoll.compile(path), io.BytesIO()
    path.with_name("factor").unlink()
    net.save(file)
    for again in (atoll.compile(file.getvalue()), pickle.loads(pickle.dumps(net))):
        assert again.run(X)[0].tolist() == [3, 6]


@pytest.mark.parametrize("reader", [atoll.compile, atoll.load])
def test_a_file_that_is_missing_or_outside_the_folder_is_refused(several, tmp_path, reader):
    path, names = several
    np.float32(7).tofile(secret := tmp_path / "secret")
    os.symlink(secret, path.with_name("link"))
    for names[0], words in [
        ("../secret", "outside"),
        (str(secret), "outside"),
        ("link", "outside"),
        ("no", "missing"),
    ]:
        with pytest.raises(atoll.ModelError, match=words):
            reader(path)
    with pytest.raises(atoll.ModelError, match="path"):
        reader(path.read_bytes())
