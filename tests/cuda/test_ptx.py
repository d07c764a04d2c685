"""NVIDIA's assembler accepts every kernel, for every generation. This needs no GPU."""

import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

import atoll
from atoll.devices.cuda.cards import GENERATIONS
from atoll.devices.protocol import Program
from tests import corpus
from tests.cpu.families import FAMILIES, Sample
from tests.cuda.harness import Eager
from tests.operators.cases import CASES


@pytest.fixture(scope="module")
def ptxas():
    """That of CUDA 12, since later ones no longer write code for Pascal."""
    wheel = find_spec("nvidia") and find_spec("nvidia.cuda_nvcc")
    folders = [str(Path(each, "bin")) for each in wheel.submodule_search_locations] if wheel else []
    return shutil.which("ptxas", path=":".join(folders)) or pytest.skip("needs ptxas, of the dev extra")


class Writing(Eager):
    """Keeps the PTX, and runs none of it."""

    def __init__(self, generation):
        super().__init__(f"sm_{generation}")
        self.texts = []

    def runs(self, artifact):
        return True

    def load(self, artifact, options, graph):
        self.texts += [
            each.tobytes()[:-1].decode() for name, each in artifact.sections.items() if "ptx" in name
        ]
        return Program()


def ptx_of(sources, generation):
    device = Writing(generation)
    for source in sources:
        atoll.compile(source, devices=[device, "reference"], cache=False)
    return list(dict.fromkeys(device.texts))


def assemble(ptxas, texts, generation, folder):
    """As one module, since the assembler is slow to start. Gives its report."""
    assert texts
    header, mark = texts[0][: texts[0].index(".address_size")], ".address_size 64"
    bodies = [
        re.sub(r"\b(kernel\d)", rf"m{place}\1", text.partition(mark)[2]) for place, text in enumerate(texts)
    ]
    (folder / "all.ptx").write_text(header + mark + "".join(bodies))
    command = [ptxas, "-v", "--warning-as-error", f"-arch=sm_{generation}", "all.ptx", "-o", "all.cubin"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("generation", "instructions"),
    [
        (61, ["dp4a.u32.s32"]),
        (75, ["mma.sync.aligned.m8n8k16"]),
        (80, ["mma.sync.aligned.m16n8k32"]),
        (90, ["mma.sync.aligned.m16n8k32", "griddepcontrol.wait"]),
    ],
)
def test_each_generation_uses_its_own_instructions(generation, instructions, ptxas, tmp_path):
    texts = ptx_of([Sample("bottleneck", number).graph for number in range(3)], generation)
    report, text = assemble(ptxas, texts, generation, tmp_path), "".join(texts)
    assert all(each in text for each in [*instructions, "fma.rn.f32"])
    assert not re.search(r"tf32|\.approx|\.ftz|\.f16", text)
    assert not re.search(r"[1-9]\d* bytes (spill|stack)", report)


@pytest.mark.slow
@pytest.mark.parametrize("generation", GENERATIONS)
def test_the_families(generation, ptxas, tmp_path):
    graphs = [
        Sample(name, number).graph for name, family in FAMILIES.items() for number in range(family.count)
    ]
    assemble(ptxas, ptx_of(graphs, generation), generation, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("generation", [GENERATIONS[0], GENERATIONS[-1]])
def test_every_operator(generation, ptxas, tmp_path):
    assemble(ptxas, ptx_of([case.model() for case in CASES], generation), generation, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenet_v2_224_int8", "resnet50_224_int8", "ssd_mobilenet_v1_300_uint8"])
def test_whole_models_stay_in_registers(name, ptxas, tmp_path):
    report = assemble(ptxas, ptx_of([corpus.model(name)], 80), 87, tmp_path)
    assert not re.search(r"[1-9]\d* bytes (spill|stack)", report)
