"""What the real targets' assembly holds. Any machine can check this for all of them."""

import functools
import re

import pytest

from atoll.devices.cpu.generating.driver import Driver
from atoll.devices.cpu.generating.kernels.depthwise import Depthwise
from atoll.devices.cpu.generating.kernels.dot import Dot
from atoll.devices.cpu.generating.kernels.stencil import Stencil
from atoll.devices.cpu.generating.targets import BASELINES, TARGETS
from atoll.devices.fusion import llvm
from atoll.devices.fusion.language import F32, I8, I16, I32, U8, ir
from atoll.graph import Tensor
from atoll.system.processor import NEEDS
from tests.cpu import assembly
from tests.cpu.emulation import INSTRUCTIONS, PREFIX
from tests.cpu.families import FAMILIES, Sample
from tests.cpu.test_weights import graph_of, in_blocks

VNNI = {"int8": "vpdpbusd", "winograd": "vpdpwssd", "float32": r"vfmadd\d+ps"}
INTENDED = {
    "avx512-vbmi": VNNI,
    "avx512-vnni": VNNI,
    "avx-vnni": VNNI,
    "avx2": {"int8": "vpmaddwd|vpmaddubsw", "winograd": "vpmaddwd", "float32": r"vfmadd\d+ps"},
    "x86-64": {"int8": "pmaddwd", "winograd": "pmaddwd", "float32": "mulps"},
    "neon-dot": {"int8": "sdot", "winograd": "smlal2?", "float32": "fmla"},
    "neon": {"int8": "sm(ul|la)l2?", "winograd": "smlal2?", "float32": "fmla"},
}

# How the instructions of each extension begin, or for AVX-512 the registers that give it away.
X86_EXTENSIONS = {
    "avx": r"v|.*%ymm|pshufb|palignr|pabs|phadd|pmaddubsw|pmulhrsw|psign|p?blend|pmov[sz]x"
    r"|pmul(ld|dq)|round|ptest|(insert|extract)ps|movs[hl]dup|movddup|popcnt"
    r"|p(min|max)(sb|sd|uw|ud)|packusdw|p(insr|extr)[bdq]|pcmp(eq|gt)q",
    "fma": r"vfn?m(add|sub)",
    "f16c": r"vcvtp[hs]2p[hs]",
    "bmi1": r"andn[lq]|bextr|bls[imr]|tzcnt",
    "bmi2": r"bzhi|mulx|pdep|pext[lq]|rorx|s(ar|hl|hr)x",
    "avx512f": r"k|vpternlog|vpdp|.*(%zmm|%k\d|mm(1[6-9]|[23]\d)|\{1to)",
    "avx512_vnni": r"vpdp",
    "avx_vnni": r"\{vex\}",
    "avx512vbmi": r"vperm([it]2)?b |vpmultishift",
    "avx512_vbmi2": r"vpsh[lr]d|vp(compress|expand)[bw]",
    "none of atoll's": r"lzcnt|movbe|vplzcnt|vpconflict|vpbroadcastm|vpopcnt|v?gf2p8"
    r"|vpmadd52|vpdpb[su][su]d(?<!busd)",
}
ARM_EXTENSIONS = {
    "asimddp": r"[su]dot",
    "none of atoll's": r"cas|swp|ld(add|set|clr|eor|apr)|sqrdml|\w*mmla|usdot|sudot|eor3"
    r"|bcax|fmlal|f(?!cvt)\w+ .*\.[48]h",
}


@functools.cache
def loops(name, layer, kind):
    found = assembly.kernels(assembly.layer(layer, kind), TARGETS[name])
    return [
        (kernel, assembly.inner_loop(text))
        for kernel, text in found
        if isinstance(kernel, Dot | Depthwise | Stencil)
    ]


@pytest.mark.parametrize("kind", ["int8", "float32"])
@pytest.mark.parametrize("name", TARGETS)
def test_inner_loops_multiply_with_the_intended_instruction_and_spill_nothing(name, kind):
    for layer in assembly.LAYERS:
        assert loops(name, layer, kind)
        for kernel, loop in loops(name, layer, kind):
            parts = getattr(kernel, "contraction", None), kernel
            products = [each.product for each in parts if hasattr(each, "product")] or [TARGETS[name].floats]
            keys = {
                "float32" if p.inputs == F32 else "winograd" if p.inputs == I16 else "int8" for p in products
            }
            intended = assembly.count("|".join(INTENDED[name][key] for key in keys), loop)
            assert intended >= 8, (layer, loop)
            assert not assembly.spills(loop), (layer, loop)
            if "vnni" in name or "vbmi" in name:
                assert not assembly.count("vpmaddwd", loop), "LLVM has split vpdpwssd in two"
            if "512" in name:
                assert all("%zmm" in line for line in loop if assembly.count("vpdp\\w+|vfmadd\\w+", [line]))


def extensions_in(text, architecture):
    patterns = X86_EXTENSIONS if architecture == "x86_64" else ARM_EXTENSIONS
    lines = set(assembly.instructions(text))
    return {name: line for name, pattern in patterns.items() for line in lines if re.match(pattern, line)}


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.slow
def test_no_instruction_needs_more_than_the_target_asks_of_the_processor(name):
    graphs = [Sample(family, number % 4).graph for number, family in enumerate(FAMILIES)]
    text = "".join(text for graph in graphs for _, text in assembly.kernels(graph, TARGETS[name]))
    used = extensions_in(text, NEEDS[name][0])
    assert not {key: line for key, line in used.items() if key not in NEEDS[name][1]}
    assert bool(used) == (TARGETS[name] not in BASELINES.values()), "the patterns have stopped matching"


@pytest.mark.parametrize("name", ["x86-64", "neon"])
def test_the_driver_runs_on_any_processor(name):
    module = ir.Module()
    Driver(module, TARGETS[name])
    assert not extensions_in(llvm.assembly(module, TARGETS[name]), NEEDS[name][0])


@pytest.mark.parametrize("name", TARGETS)
def test_llvm_is_offered_only_what_the_target_asks_of_the_processor(name):
    renamed = {"bmi": "bmi1", "neon": "asimd", "dotprod": "asimddp"}
    offered = {renamed.get(each, each) for each in TARGETS[name].features if not each.startswith("fast-")}
    assert offered <= {feature.replace("_", "") for feature in NEEDS[name][1]}
    assert TARGETS[name].processor in ("generic", "x86-64")
    assert TARGETS[name].triple.startswith(NEEDS[name][0])


def assembled(name, write, *dtypes):
    """The instructions for a function of whole registers, which arrive in numbers 0, 1 and 2."""
    module, target = ir.Module(), TARGETS[name]
    v = target(module, "probe", 1)
    values = [v.constant(0, dtype, 4 * target.lanes // dtype.itemsize) for dtype in dtypes]
    v.finish()
    v.function = ir.Function(module, "f", ir.VOID, [each.ir.type for each in values])
    v.pin(
        [
            write(
                v, *(each.like(argument) for each, argument in zip(values, v.function.arguments, strict=True))
            )
        ]
    )
    v.function.end("ret void")
    assert {each.removeprefix(PREFIX) for each in module.globals if each.startswith(PREFIX)} <= set(
        INSTRUCTIONS
    )
    return "\n".join(assembly.instructions(llvm.assembly(module, target)))


# LLVM prints operands in the reverse of the order in Intel's manual.
@pytest.mark.parametrize(
    ("write", "dtypes", "wanted"),
    [
        (lambda v, *rest: v.dot(*rest), (I32, U8, I8), "vpdpbusd %Rmm2, %Rmm1, %Rmm0"),
        (lambda v, *rest: v.dot(*rest), (I32, I16, I16), "vpdpwssd %Rmm2, %Rmm1, %Rmm0"),
        (lambda v, a, b: v.pack(a, b, I16), (I32, I32), "vpackssdw %Rmm1, %Rmm0, "),
        (lambda v, a, b: v.pack(a, b, I8), (I16, I16), "vpacksswb %Rmm1, %Rmm0, "),
        (lambda v, a, b: v.pack(a, b, U8), (I16, I16), "vpackuswb %Rmm1, %Rmm0, "),
        (lambda v, x: v.round(x), (F32,), r"vcvtps2dq %Rmm0, %Rmm\d+\n"),
    ],
)
@pytest.mark.parametrize("name", ["avx512-vbmi", "avx512-vnni", "avx-vnni"])
def test_what_the_stand_ins_replace_becomes_that_instruction(name, write, dtypes, wanted):
    assert re.search(wanted.replace("R", "z" if "512" in name else "y"), assembled(name, write, *dtypes))


@pytest.mark.parametrize(
    ("name", "intrinsic", "count", "wanted"),
    [
        ("avx512-vnni", "pshuf.b.512", 2, "vpshufb %zmm1, %zmm0, "),
        ("avx512-vbmi", "vpermi2var.qi.512", 3, "vpermi2b %zmm2, %zmm0, %zmm1|vpermt2b %zmm2, %zmm1, %zmm0"),
    ],
)
def test_tables_and_indices_keep_their_places(name, intrinsic, count, wanted):
    assert re.search(
        wanted, assembled(name, lambda v, *rest: v.intrinsic(PREFIX + intrinsic, *rest), *[U8] * count)
    )


@pytest.mark.parametrize("name", ["avx2", "avx512-vnni", "neon"])
@pytest.mark.parametrize("rows", [1, 16, 96])
def test_nibbles_are_widened_to_floats_in_registers(name, rows):
    x, w = Tensor("x", (rows, 64), F32), in_blocks((96, 64), (1, 32))
    graph = graph_of(x, ("FULLY_CONNECTED", [x, w], {"weights_only": True}))
    *widening, (_, text) = assembly.kernels(graph, TARGETS[name])
    assert bool(widening) == (rows == 96)  # So many rows share one widening of each block.
    loop = assembly.inner_loop(text)
    assert assembly.count(assembly.MULTIPLIES, loop) and not assembly.spills(loop)
