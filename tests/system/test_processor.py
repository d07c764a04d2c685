"""What atoll learns of the machine, and the target that it chooses from that."""

import os

import pytest

import atoll
from atoll.system import processor
from tests.cpu.families import Sample
from tests.cpu.harness import CHOSEN, NATIVE

HASWELL = "sse2 avx avx2 fma f16c bmi1 bmi2"
SKYLAKE = f"{HASWELL} avx512f avx512bw avx512dq avx512vl"


@pytest.mark.parametrize(
    ("architecture", "features", "best"),
    [
        ("x86_64", "sse2 sse4_2 avx", "x86-64"),
        ("x86_64", HASWELL.replace("fma", ""), "x86-64"),
        ("x86_64", HASWELL, "avx2"),
        ("x86_64", SKYLAKE, "avx2"),
        ("x86_64", f"{HASWELL} avx_vnni", "avx-vnni"),
        ("x86_64", f"{SKYLAKE} avx512_vnni", "avx512-vnni"),
        ("x86_64", f"{SKYLAKE} avx512_vnni avx512vbmi avx512_vbmi2 avx_vnni", "avx512-vbmi"),
        ("aarch64", "asimd", "neon"),
        ("aarch64", "asimd asimddp", "neon-dot"),
        ("riscv64", "", ""),
    ],
)
def test_the_best_target_is_chosen(monkeypatch, architecture, features, best):
    monkeypatch.setattr(processor, "architecture", lambda: architecture)
    monkeypatch.setattr(processor, "processor_features", lambda: frozenset(features.split()))
    assert processor.resolve_target(None) == best


def test_this_processor_is_recognised():
    assert NATIVE[0] == (CHOSEN or NATIVE)[0]
    assert NATIVE[-1] in ("x86-64", "neon")


def test_code_for_another_processor_is_refused():
    other = "neon" if "x86-64" in NATIVE else "x86-64"
    sample = Sample("dense", 0)
    net = atoll.compile(sample.graph, devices=["cpu"], target=other, cache=False)
    with pytest.raises(atoll.DeviceError, match=other):
        net.run(*next(sample.inputs()))


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        (None, {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "600000 100000", "a/cpu.max": "300000 100000"}, 3),
        ("0::/not/mounted", {"cpu.max": "400000 100000"}, 4),
        (
            "3:cpu,cpuacct:/a\n1:name=systemd:/b",
            {"cpu/a/cpu.cfs_quota_us": "50000", "cpu/a/cpu.cfs_period_us": "10000"},
            5,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_usable_cores_heed_affinity_and_quotas(monkeypatch, tmp_path, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(8)))
    for name, text in {**files, **({"groups": groups} if groups else {})}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert processor.usable_cores(str(tmp_path / "groups"), str(tmp_path)) == cores


@pytest.mark.skipif("x86-64" not in NATIVE, reason="Arm's features never come from /proc")
def test_the_features_are_found_where_proc_hides_them(monkeypatch):
    wanted = {feature for _, needed in processor.NEEDS.values() for feature in needed}
    listed = processor.processor_features() & wanted
    monkeypatch.setattr(processor, "_first_processor", dict)
    assert processor.processor_features.__wrapped__() == listed
