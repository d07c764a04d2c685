import errno
import gc
import os
import pickle
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest

import atoll
from atoll.devices import cpu
from atoll.store import cache, container, shelves
from atoll.store.sections import as_bytes, joined
from atoll.store.source import Source
from atoll.system import processor
from tests.deployment import Accelerator, X, answer, chain, dense, output_of, start


def hit(source, **settings):
    """Whether the model came from the cache, once its answer has been checked."""
    with atoll.compile(source, **settings) as net:
        np.testing.assert_array_equal(net.run(X)[0], answer(source))
        return net.from_cache


def test_the_same_content_hits_however_it_is_given(model, tmp_path):
    assert not hit(model)
    assert hit(str(model)) and hit(model.read_bytes()) and hit(bytearray(model.read_bytes()))
    assert hit(shutil.copy(model, tmp_path / "other name"))
    with open(model, "rb") as file:
        assert atoll.compile(file).from_cache
    assert not hit(model, cache=False)
    assert [atoll.compile(chain("SIN")).from_cache for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    "settings",
    [
        {"devices": ["reference"]},
        {"threads": 7},
        {"preference": "low_power"},
        {"input_shapes": {"x": (3, 64)}},
        {"outputs": ["hidden"]},
        {"fuse": False},
        {"reuse_buffers": False},
        {"target": "x86-64"},
    ],
    ids=str,
)
def test_each_setting_is_in_the_key(model, settings):
    if settings.get("target") == cpu.targets_here()[0]:
        settings = {"target": "neon"}
    atoll.compile(model)
    assert [atoll.compile(model, **settings).from_cache for _ in range(2)] == [False, True]


def test_the_processor_and_the_generator_are_in_the_key(model, monkeypatch):
    assert not hit(model)
    if len(cpu.targets_here()) > 1:
        monkeypatch.setattr(processor, "processor_features", lambda: frozenset({"asimd"}))
        assert not hit(model)
    monkeypatch.setattr(cache, "source_stamp", lambda: "another")
    assert not hit(model)


def test_editing_the_source_changes_its_stamp(tmp_path):
    (tmp_path / "devices" / "cpu").mkdir(parents=True)
    marks = []
    for text in ("a = 1", "a = 22"):
        (tmp_path / "devices" / "cpu" / "kernel.py").write_text(text)
        marks.append(cache.source_stamp.__wrapped__(str(tmp_path)))
    assert len(set(marks)) == 2


def test_installing_other_source_changes_the_stamp(tmp_path):
    record = tmp_path / f"atoll-{atoll.__version__}.dist-info" / "RECORD"
    record.parent.mkdir()
    marks = []
    for digest in "aba":
        record.write_text(f"atoll/passes/order.py,sha256={digest},10")
        marks.append(cache.source_stamp.__wrapped__(str(tmp_path / "atoll")))
    assert marks[0] == marks[2] != marks[1]


def test_changed_content_misses_even_with_the_same_size_and_time(model):
    before = model.stat()
    assert not hit(model)
    model.write_bytes(dense(seed=1))
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert model.stat().st_size == before.st_size
    assert not hit(model)


def test_content_with_the_same_checksum_misses():
    one = dense()
    # Adding a multiple of CRC-32's polynomial to some weights leaves the checksum as it was.
    other, at = (
        np.frombuffer(one, np.uint8).copy(),
        one.index(atoll.load(one).nodes[0].input(1).data.tobytes()),
    )
    other[at : at + 5] ^= np.frombuffer(0x1DB710641.to_bytes(5, "little"), np.uint8)
    assert zlib.crc32(other) == zlib.crc32(one)
    assert [hit(one), hit(other.tobytes())] == [False, False]


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("devices", [None, ["reference"]])
def test_a_net_outlives_its_file_and_its_cache(model, folder, use_cache, devices):
    rows, wanted = np.tile(X, (2, 1)), answer(model)
    atoll.compile(model, devices=devices)
    net = atoll.compile(model, cache=use_cache, devices=devices)
    model.write_bytes(b"")
    shutil.rmtree(folder)
    np.testing.assert_array_equal(net.run(X)[0], wanted)
    np.testing.assert_array_equal(net.run(rows)[0], np.tile(wanted, (2, 1)))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(net)).run(X)[0], wanted)


def test_a_graph_or_buffer_may_change_after_compiling():
    data, graph = bytearray(dense()), atoll.load(dense())
    nets = [atoll.compile(data), atoll.compile(graph)]
    data[:] = bytes(len(data))
    graph.nodes.clear()
    for net in nets:
        np.testing.assert_array_equal(net.run(np.tile(X, (2, 1)))[0][:1], answer(dense()))


def test_a_token_stands_for_the_content(model):
    assert not hit(model, cache_token="v1")
    model.write_bytes(dense(seed=1))
    net = atoll.compile(model, cache_token="v1")
    assert net.from_cache
    np.testing.assert_array_equal(net.run(X)[0], answer(dense()))
    assert not hit(model, cache_token=b"v2")


DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "longer": lambda data: data + b"\0",
    "zeros": lambda data: bytes(len(data)),
    "bit": lambda data: data[:-12] + bytes([data[-12] ^ 1]) + data[-11:],
    "swapped": lambda data: data[:-128] + data[-64:] + data[-128:-64],
}


def overwrite(path, data):
    path.chmod(0o600)
    path.write_bytes(data)


@pytest.mark.parametrize("token", [None, "token"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_heals(model, folder, damage, token):
    hit(model, cache_token=token)
    for path in folder.iterdir():
        overwrite(path, DAMAGE[damage](path.read_bytes()))
    assert [hit(model, cache_token=token) for _ in range(2)] == [False, True]


@pytest.mark.parametrize("token", [None, "token"])
@pytest.mark.parametrize("devices", [None, ["reference"]])
def test_no_damage_to_one_file_changes_an_answer(folder, token, devices):
    model, random = dense(units=300), np.random.default_rng(0)
    hit(model, cache_token=token, devices=devices)
    good = {path: path.read_bytes() for path in folder.iterdir()}
    wanted = answer(model)
    for path, data in good.items():
        for at in (0, 8, 30, *random.integers(len(data), size=2), len(data) - 1):
            shutil.rmtree(folder)
            folder.mkdir(0o700)
            damaged = data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]
            for each, content in (good | {path: damaged}).items():
                each.touch(0o600)
                each.write_bytes(content)
            np.testing.assert_array_equal(
                atoll.compile(model, cache_token=token, devices=devices).run(X)[0], wanted
            )
            assert atoll.compile(model, cache_token=token, devices=devices).from_cache


def test_folders_and_huge_files_under_the_caches_names_fail_no_compile(model, folder):
    hit(model)
    for number, path in enumerate(sorted(folder.iterdir())):
        path.unlink()
        if number % 2:
            path.mkdir()
        else:
            path.touch(0o600)
            os.truncate(path, 1 << 40)
    assert not hit(model)


def test_a_relative_folder_fails_no_compile_when_the_working_folder_is_gone(model, tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert not hit(model, cache="relative")


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_weights_and_kernels_are_kept_once_for_all_shapes_and_models(folder):
    weights = np.random.default_rng(0).normal(size=(512, 512))

    def product(name):
        b = atoll.Builder()
        return b.build(b.fully_connected(b.input(name, (None, 512)), weights))

    net = atoll.compile(product("x"), threads=1)
    for rows in range(24, 150, 24):
        net.run(np.ones((rows, 512), np.float32))
    # The model's copy, and its weights as packed for one row and for many.
    assert stored_bytes(folder) < 3.2 * 2**20
    before = stored_bytes(folder)
    other = atoll.compile(product("another name"), threads=1, input_shapes=[(24, 512)])
    assert not other.from_cache and stored_bytes(folder) - before < 2**20 + 2**17  # Only its own copy.


def test_a_live_net_holds_one_descriptor_however_many_shapes_it_has(model):
    net = atoll.compile(model)
    before = len(os.listdir("/proc/self/fd"))
    for rows in range(2, 6):
        net.run(np.tile(X, (rows, 1)))
    assert len(os.listdir("/proc/self/fd")) <= before


def test_an_entry_under_another_name_is_not_used(folder):
    hit(dense(0)), hit(dense(1))
    entries = list(folder.glob("*.entry"))
    for path, data in zip(entries, [path.read_bytes() for path in entries[1:] + entries[:1]], strict=True):
        overwrite(path, data)
    assert [hit(dense(0)), hit(dense(1))] == [False, False]


def test_a_copy_of_the_model_that_is_cut_while_in_use_is_not_read(model, folder):
    source = Source(model)
    source.settle()
    from_bytes = Source(model.read_bytes())
    overwrite(next(folder.glob("*.pack")), b"")
    assert source.read() == model.read_bytes()
    with pytest.raises(atoll.ModelError, match="damaged while in use"):
        from_bytes.read()


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_to_is_not_used(model, folder, mode, caplog):
    hit(model)
    assert {path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())} == {0o700, 0o400}
    folder.chmod(mode)
    assert [hit(model), hit(model)] == [False, False]
    assert ["chmod" in record.message for record in caplog.records] == [True]
    assert "others can write" in shelves.status()[1]


def test_another_users_folder_is_not_used(model, folder, monkeypatch):
    hit(model)
    if os.getuid() == 0:
        os.chown(folder, 54321, -1)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert not hit(model)


def test_files_that_others_can_write_to_and_links_and_pipes_are_not_used(model, folder, tmp_path):
    hit(model)
    entry = max(folder.glob("*.entry"), key=os.path.getsize)
    entry.chmod(0o666)
    assert not hit(model)
    entry.symlink_to(entry.rename(tmp_path / "elsewhere"))
    assert not hit(model)
    entry.unlink()
    os.mkfifo(entry)
    assert [hit(model), hit(model)] == [False, True]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_is_harmless(model, folder, monkeypatch, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "replace", fail)
    assert [hit(model), hit(model)] == [False, False]
    assert not list(folder.iterdir())


def test_a_folder_that_cannot_be_made_is_harmless(model):
    assert not hit(model, cache=model / "folder")


def test_the_limit_drops_the_least_recently_used_and_only_our_own(folder, monkeypatch):
    hit(dense(0), devices=["reference"])
    size = sum(shelves.status()[2])
    monkeypatch.setenv("ATOLL_CACHE_MB", str(2.5 * size / 2**20))
    hit(dense(1), devices=["reference"])
    (folder / "notes.txt").write_text("mine")
    (abandoned := folder / f"{'0' * 8}-{'0' * 8}.entry.{'0' * 16}.part").touch()
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    assert [hit(dense(seed), devices=["reference"]) for seed in (0, 2, 0, 1)] == [True, False, True, False]
    assert sum(shelves.status()[2]) <= 2.5 * size
    assert (folder / "notes.txt").exists() and not abandoned.exists()


def test_a_model_that_does_not_fit_says_so_once(folder, monkeypatch, caplog):
    monkeypatch.setenv("ATOLL_CACHE_MB", "0.001")
    monkeypatch.setattr(shelves, "_reported", set())
    assert not hit(dense(0)) and not hit(dense(0))
    assert caplog.text.count("unless ATOLL_CACHE_MB is raised") == 1


def test_processes_that_race_or_are_killed_while_writing_do_no_harm(model):
    dying = """
        import os
        os.replace = lambda part, _: (os.truncate(part, 100), os.kill(os.getpid(), 9))
        atoll.compile(sys.argv[1])
    """
    killed = start(dying, model)
    racers = [start("print(atoll.compile(sys.argv[1]).run(X)[0].tolist())", model) for _ in range(3)]
    assert set(map(output_of, racers)) == {str(answer(model).tolist())}
    killed.communicate()
    assert hit(model)


def test_a_hit_needs_no_compiler(model):
    hit(model, devices=["cpu"]), hit(model)
    code = """
        sys.modules["llvmlite"] = None
        before = set(sys.modules)
        for devices in (["cpu"], None):
            net = atoll.compile(sys.argv[1], devices=devices)
            print(net.from_cache, net.run(X)[0].tolist())
        heavy = "atoll.graph atoll.operators atoll.formats nacl hashlib json logging platformdirs"
        print(set(heavy.split()) & set(sys.modules) - before)
    """
    assert output_of(start(code, model)).splitlines() == [f"True {answer(model).tolist()}"] * 2 + ["set()"]


@pytest.mark.parametrize("mode", ["w+b", "a+b"])
def test_an_open_file_serves_as_the_cache(model, folder, tmp_path, mode):
    with open(tmp_path / "file", mode) as file:
        assert [hit(each, cache=file) for each in (model, dense(1), model, dense(1))] == [
            False,
            False,
            True,
            True,
        ]
        net = atoll.compile(model, cache=file)
        file.truncate(os.fstat(file.fileno()).st_size - 9)
        assert [hit(each, cache=file) for each in (model, dense(1), dense(1))] == [True, False, True]
        os.pwrite(file.fileno(), b"!", 2000) if mode == "w+b" else file.truncate(0)
        assert [hit(model, cache=file) for _ in range(2)] == [False, True]
    np.testing.assert_array_equal(net.run(np.tile(X, (2, 1)))[0][:1], answer(model))
    with open(tmp_path / "file", "rb") as file:
        assert [hit(model, cache=file), hit(dense(2), cache=file)] == [True, False]
    assert not folder.exists()


def test_another_packages_device_is_cached_only_with_a_fingerprint():
    device = Accelerator(SIN=1)
    assert [atoll.compile(chain("SIN"), devices=[device]).from_cache for _ in range(2)] == [False, False]
    for version in "12":
        device.fingerprint = lambda _, version=version: version
        assert [atoll.compile(chain("SIN"), devices=[device]).from_cache for _ in range(2)] == [False, True]


def held(folder):
    maps = Path("/proc/self/maps").read_text()
    return maps.count(str(folder)) + sum(
        str(folder) in os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()
    )


@pytest.mark.parametrize("devices", [None, ["reference"]])
@pytest.mark.parametrize("end", ["close", "drop"])
def test_closing_or_dropping_a_net_releases_its_files(model, folder, devices, end):
    gc.disable()
    try:
        for _ in ("cold", "warm"):
            net = atoll.compile(model, devices=devices)
            net.run(X), net.run(np.tile(X, (2, 1)))
            assert held(folder)
            net.close() if end == "close" else (net := None)
            assert not held(folder)
    finally:
        gc.enable()


def test_weights_are_found_by_name_and_layout_in_the_shared_file(model, folder):
    weights = atoll.compile(model).weights
    assert sum(view.nbytes for view in weights.values()) >= 128 * 64
    lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]
    assert {line[1] for line in lines} == {"r--s"}
    spans = [range(*(int(end, 16) for end in line[0].split("-"))) for line in lines]
    for view in weights.values():
        assert any(view.ctypes.data in span for span in spans)
        assert view.ctypes.data % 64 == 0 and not view.flags.writeable
    name, layout = next(iter(weights))
    with pytest.raises(KeyError, match=layout):
        weights[name, "another layout"]


def test_large_sections_start_on_a_64_kb_page_and_equal_ones_are_stored_once():
    sections = [b"a", bytes(5000), b"b" * 2**20, bytes(5000), b""]
    pieces = container.pack({"sections": sections})
    data = joined(pieces, sum(map(len, pieces)))
    found = container.Container(data).manifest()["sections"]
    offsets = [as_bytes(view).ctypes.data - as_bytes(data).ctypes.data for view in found[:4]]
    assert found == sections and offsets == [64, 128, 65536, 128]


def test_a_pickled_net_recompiles_for_another_processor(model, monkeypatch):
    best, *_, worst = cpu.targets_here() * 2
    pickled = pickle.dumps(atoll.compile(model, target=best, outputs=["hidden"]))
    model.unlink()
    monkeypatch.setattr(processor, "processor_features", lambda: frozenset({"asimd"}))
    net = pickle.loads(pickled)
    assert net.plan.subject.target == worst
    np.testing.assert_array_equal(net.run(X)[0], answer(dense(), outputs=["hidden"]))


@pytest.mark.parametrize("source", ["missing.tflite", ".", b"", b"not a model", "/dev/null", 5, None])
def test_what_is_no_model_is_refused_and_not_kept(source, folder):
    with pytest.raises(atoll.Error):
        atoll.compile(source)
    assert not list(folder.iterdir())
