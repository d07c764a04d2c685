import io
import os
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import atoll
from atoll.cli import main
from atoll.compiler import shipped
from atoll.compiler.signing import generate_keys
from atoll.devices import cpu
from atoll.store import container, package
from atoll.store.source import Source
from atoll.system import memory, processor
from atoll.tflite import Interpreter
from tests.deployment import X, answer, dense, output_of, start
from tests.store import fuzz_packages

SAVED = Path(__file__).parent / "packages"
FOREIGN = "neon" if "x86-64" in cpu.targets_here() else "avx2"


def saved(source, private_key=None, targets=None, **settings):
    file = io.BytesIO()
    atoll.compile(source, **settings).save(file, private_key, targets=targets)
    return file.getvalue()


@pytest.fixture(scope="module")
def signed(keys):
    return saved(dense(), keys[0], cache=False)


@pytest.fixture
def mapped(monkeypatch):
    """All the machine code that is made executable from now on."""
    codes, real = [], memory.executable_memory
    monkeypatch.setattr(memory, "executable_memory", lambda code: codes.append(bytes(code)) or real(code))
    return codes


def rewritten(data, change):
    manifest = container.Container(memoryview(data)).manifest()
    change(manifest)
    return b"".join(container.pack(manifest))


def test_a_verified_package_runs_without_llvmlite(model, tmp_path, keys):
    (private := tmp_path / "private.pem").write_bytes(keys[0])
    (public := tmp_path / "public.pem").write_bytes(b"\xef\xbb\xbf" + keys[1].replace(b"\n", b"\r\n"))
    atoll.compile(model, threads=1).save(path := tmp_path / "model.atoll", private_key=private)
    code = """
        sys.modules["llvmlite"] = None
        for settings in ({"cache": False}, {"threads": 3}, {"devices": ["cpu"], "input_shapes": [[1, 64]]}):
            net = atoll.compile(sys.argv[1], public_key=sys.argv[2], **settings)
            print(net.plan[0].device, net.run(X)[0].tolist())
    """
    out = output_of(start(code, path, public, ATOLL_CACHE_DIR=str(tmp_path / "empty")))
    assert out.splitlines() == [f"cpu {answer(model).tolist()}"] * 3


@pytest.mark.slow
def test_sizes_from_the_data_keep_their_code_and_their_room(tmp_path, keys):
    b = atoll.Builder()
    net = atoll.compile(b.build(b.node("RANGE", 0, b.input("count", (), "int32"), 1)))
    net.run(np.int32(300))
    net.save(path := tmp_path / "model.atoll", private_key=keys[0])
    (public := tmp_path / "public.pem").write_bytes(keys[1])
    code = """
        sys.modules["llvmlite"] = None
        net = atoll.compile(sys.argv[1], public_key=sys.argv[2])
        for count in (3, 300, 9000, 5):
            right = net.run(np.int32(count))[0].tolist() == list(range(count))
            print(net.plan[0].device, right, len(net._variants()._kept))
    """
    out = output_of(start(code, path, public, ATOLL_CACHE_DIR=str(tmp_path / "empty")))
    assert out.splitlines() == ["cpu True 0"] * 2 + ["cpu True 1"] * 2
    again = atoll.compile(path, public_key=keys[1])
    assert again.from_cache and again.run(np.int32(9000))[0].size == 9000
    assert [step.device for step in again._opened().latest().plan] == ["cpu"]


def test_a_changed_byte_anywhere_is_refused_before_any_code_is_mapped(signed, keys, mapped):
    ends = [*range(80), *range(len(signed) - 80, len(signed))]
    for at in (*ends, *range(0, len(signed), 397)):
        changed = bytearray(signed)
        changed[at] ^= 1
        with pytest.raises(atoll.PackageError):
            atoll.compile(changed, public_key=keys[1], cache_token="the same")
    for changed in (signed[:-1], signed[:-64], signed + b"\0", signed[:5], b""):
        with pytest.raises(atoll.PackageError):
            atoll.compile(changed, public_key=keys[1])
    assert not mapped


def test_another_key_or_no_signature_is_refused_even_after_a_hit(signed, keys, model):
    atoll.compile(signed, public_key=keys[1]), atoll.compile(signed)
    with pytest.raises(atoll.PackageError, match="another key"):
        atoll.compile(signed, public_key=generate_keys()[1])
    with pytest.raises(atoll.PackageError, match="not signed"):
        atoll.compile(saved(model), public_key=keys[1])
    with pytest.raises(atoll.PackageError, match="no signed package"):
        atoll.compile(model, public_key=keys[1])


def test_bad_keys_are_explained_and_leave_the_old_file(signed, keys, tmp_path):
    for key in (keys[0], b"", "missing.pem", 7):
        with pytest.raises(atoll.PackageError, match="key"):
            atoll.compile(signed, public_key=key)
    (path := tmp_path / "old.atoll").write_bytes(b"old")
    with pytest.raises(atoll.PackageError, match="private key"):
        atoll.compile(signed).save(path, keys[1])
    assert path.read_bytes() == b"old"


def test_without_a_key_the_code_in_a_package_never_runs(signed, mapped):
    def poison(manifest):
        sections = manifest["plans"][0]["sections"]
        sections["0/kernel0"] = b"POISON" + bytes(sections["0/kernel0"])

    net = atoll.compile(rewritten(signed, poison))
    np.testing.assert_array_equal(net.run(X)[0], answer(dense()))
    assert not net.from_cache and mapped and not any(b"POISON" in code for code in mapped)


@pytest.mark.parametrize("use_cache", [True, False])
def test_what_was_verified_is_what_runs(signed, keys, tmp_path, use_cache):
    (path := tmp_path / "model.atoll").write_bytes(signed)
    net = atoll.compile(path, public_key=keys[1], cache=use_cache)
    with open(path, "r+b") as file:
        file.write(bytes(len(signed)))
    np.testing.assert_array_equal(net.run(X)[0], answer(dense()))
    os.truncate(path, 0)
    np.testing.assert_array_equal(net.run(np.tile(X, (2, 1)))[0][1:], answer(dense()))
    assert pickle.loads(pickle.dumps(net)).from_cache


def test_each_machine_takes_the_best_target_that_it_runs(model, keys, monkeypatch):
    here = cpu.targets_here()
    data = saved(model, keys[0], [FOREIGN, *reversed(here)])
    assert sorted(package.describe(memoryview(data)).targets) == sorted([FOREIGN, *here])
    for features, target in ((processor.processor_features(), here[0]), (frozenset({"asimd"}), here[-1])):
        monkeypatch.setattr(processor, "processor_features", lambda features=features: features)
        net = atoll.compile(data, public_key=keys[1], cache=False)
        assert net.from_cache and net.plan.subject.target == target


def test_code_for_another_processor_is_saved_but_never_run(model, keys, mapped):
    net, file = atoll.compile(model, target=FOREIGN), io.BytesIO()
    with pytest.raises(atoll.DeviceError, match=FOREIGN):
        net.run(X)
    net.save(file, keys[0])
    assert package.describe(file.getbuffer()).targets == [FOREIGN] and not mapped
    net = atoll.compile(file.getvalue(), public_key=keys[1])
    assert not net.from_cache
    np.testing.assert_array_equal(net.run(X)[0], answer(model))


@pytest.mark.parametrize("changed", [(cpu.CpuDevice, "interface"), (shipped, "LAYOUT")])
def test_code_for_another_interface_is_compiled_anew(signed, keys, monkeypatch, changed, caplog):
    monkeypatch.setattr(*changed, getattr(*changed) + 1)
    net = atoll.compile(signed, public_key=keys[1])
    assert ["another interface" in message for message in caplog.messages] == [True]
    assert not net.from_cache
    np.testing.assert_array_equal(net.run(X)[0], answer(dense()))


@pytest.mark.parametrize("with_key", [True, False])
def test_a_package_keeps_its_shapes_and_outputs_unless_told_otherwise(model, keys, with_key):
    data = saved(model, keys[0], input_shapes={"x": (3, 64)}, outputs=["hidden"])
    key = keys[1] if with_key else None
    assert [port.shape for port in atoll.compile(data, public_key=key).outputs] == [(3, 128)]
    net = atoll.compile(saved(data), input_shapes=[(2, 64)])
    assert [port.shape for port in net.outputs] == [(2, 128)]
    net = atoll.compile(data, public_key=key, outputs=["y"], devices=["reference"])
    assert (net.outputs[0].shape, net.plan[0].device) == ((3, 8), "reference")


def test_saving_is_repeatable_and_keeps_the_model_as_it_was(model):
    assert saved(model) == saved(model) == saved(model, cache=False)
    assert package.read(memoryview(saved(model))).model == model.read_bytes()


@pytest.mark.parametrize(
    ("at", "value", "message"),
    [
        (8, b"\3", "version 3.*upgrade"),
        (14, b"\2", "aligned"),
        (16, b"BE", "byte order"),
        (70, b"!", "checksum"),
    ],
)
def test_version_alignment_byte_order_and_checksum_are_checked(signed, at, value, message):
    with pytest.raises(atoll.PackageError, match=message):
        atoll.compile(signed[:at] + value + signed[at + len(value) :])


def test_a_version_1_package_still_runs():
    """It was signed by an earlier generator. Its model doubles four numbers and adds one."""
    for key in (None, SAVED / "version1.pem"):
        net = atoll.compile(SAVED / "version1.atoll", public_key=key)
        assert net.run(np.float32([0, 1, 2, 3]))[0].tolist() == [1, 3, 5, 7]


@pytest.mark.parametrize("version", range(1, container.VERSION + 1))
@pytest.mark.parametrize("verified", [False, True])
def test_each_version_keeps_its_shapes_and_its_twin(version, verified):
    """The model is 2x + 1, compiled for three rows. Its twin is 3x + 1, so that they can be told apart."""
    path, x = SAVED / f"version{version}_twin.atoll", np.ones((3, 4), np.float32)
    key = path.with_suffix(".pem") if verified else None
    net = atoll.compile(path, public_key=key)
    assert net.inputs[0].shape == x.shape and (net.run(x)[0] == 3).all()
    again = Source(saved(path, public_key=key))
    assert (atoll.compile(again.twin).run(x)[0] == 4).all()


def test_mutated_packages_run_or_are_refused(keys):
    data = fuzz_packages.original(keys[0])
    endings = Counter(fuzz_packages.attempt(seed, data, keys[1]) for seed in range(250))
    assert endings["ran"] > 20 and endings["PackageError"] > 20


@pytest.mark.parametrize(
    ("sign", "target", "verify", "rows", "reason"),
    [
        (True, None, True, [1], None),
        (False, None, False, [1, 2], "it is not signed"),
        (True, None, False, [1], "no key was given"),
        (True, FOREIGN, True, [1], f"cannot run its code for {FOREIGN}"),
        (True, None, True, [1, 2, 3], "it is for the input shapes [[1, 64]]"),
    ],
)
def test_one_notice_says_why_code_is_not_used(model, keys, caplog, sign, target, verify, rows, reason):
    data = saved(model, keys[0] if sign else None, target and [target])
    net = atoll.compile(data, public_key=keys[1] if verify else None)
    for count in rows:
        net.run(X.repeat(count, 0))
    assert [reason in message for message in caplog.messages] == [True] * bool(reason)


def test_inspect_says_whether_the_code_is_used(signed, keys, tmp_path, capsys):
    (path := tmp_path / "model.atoll").write_bytes(signed)
    (key := tmp_path / "key.pub").write_bytes(keys[1])
    for options, line in (
        ([], "its code is not used: no key"),
        (["--public-key", str(key)], "its code is used"),
    ):
        with pytest.raises(SystemExit):
            main(["inspect", str(path), *options])
        assert line in capsys.readouterr().out


def test_a_package_uses_cores_that_its_builder_lacked(keys, monkeypatch):
    b = atoll.Builder()
    x, weights = (np.float32(np.random.default_rng(0).integers(1, 9, (n, 256))) for n in (4096, 256))
    graph = b.build(b.fully_connected(b.input("x", x.shape), weights))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    data = saved(graph, keys[0], [cpu.targets_here()[0], "pi5"])
    assert "neon-dot" in package.describe(memoryview(data)).targets
    for threads in (1, 4, 12):
        net = atoll.compile(data, public_key=keys[1], threads=threads)
        assert (net.from_cache, net._first.programs[0].threads) == (True, threads)
        np.testing.assert_array_equal(net.run(x)[0], x @ weights.T)


def test_keys_are_in_the_form_that_other_tools_use():
    ed25519 = pytest.importorskip("cryptography.hazmat.primitives.asymmetric.ed25519")
    from cryptography.hazmat.primitives import serialization as forms

    private, public = generate_keys()
    key, pem = forms.load_pem_private_key(private, None), forms.Encoding.PEM
    assert isinstance(key, ed25519.Ed25519PrivateKey)
    assert key.private_bytes(pem, forms.PrivateFormat.PKCS8, forms.NoEncryption()) == private
    assert key.public_key().public_bytes(pem, forms.PublicFormat.SubjectPublicKeyInfo) == public


def test_the_drop_in_takes_its_key_from_the_environment(signed, keys, monkeypatch, caplog):
    monkeypatch.setenv("ATOLL_PUBLIC_KEY", keys[1].decode())
    Interpreter(model_content=signed).allocate_tensors()
    assert not caplog.messages
    with pytest.raises(ValueError, match="no signed package"):
        Interpreter(model_content=dense())
