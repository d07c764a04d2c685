"""llvm-mca's estimates for the inner loops of the Arm targets. They are not measurements.

It schedules a loop on LLVM's model of a core, with every load taken to hit the nearest cache. The peak is
its figure for the same multiplications with nothing between them.
"""

from __future__ import annotations

import argparse
import itertools
import re
import shutil
import subprocess

from atoll.devices.cpu.generating.kernels.depthwise import Depthwise
from atoll.devices.cpu.generating.kernels.dot import Dot
from atoll.devices.cpu.generating.kernels.stencil import Stencil
from atoll.devices.cpu.generating.targets import TARGETS
from tests.cpu import assembly

# LLVM schedules a Cortex-A76 as if it were an A57. The Neoverse N1 is derived from it, and has its own model.
CORES = {"cortex-a72": "neon", "cortex-a76": "neon-dot", "neoverse-n1": "neon-dot", "cortex-a55": "neon-dot"}
WORK = {
    "sdot": 16,
    "8h": 8,
    "4s": 4,
}  # Multiply-adds in an instruction, by the first of these that it spells.
TURNS = 100


def cycles(program: str, core: str, lines: list[str]) -> float:
    command = [program, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={TURNS}"]
    report = subprocess.run(
        command, input="\n".join(lines), capture_output=True, text=True, check=True
    ).stdout
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / TURNS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", nargs="?", default="llvm-mca", help="such as llvm-mca-22")
    program = parser.parse_args().program
    if not shutil.which(program):
        parser.error(f"{program} is not installed; Debian has it in the package llvm")
    print("Estimated multiply-adds a cycle in the inner loop, and their share of the estimated peak\n")
    print(f"| layer | type | {' | '.join(f'{core}, `{name}`' for core, name in CORES.items())} |")
    print("|---|---|" + "--:|" * len(CORES))
    for kind, layer in itertools.product(("int8", "float32"), assembly.LAYERS):
        cells = []
        for core, name in CORES.items():
            kernels = assembly.kernels(assembly.layer(layer, kind), TARGETS[name])
            loop = assembly.inner_loop(
                next(text for k, text in kernels if isinstance(k, Dot | Depthwise | Stencil))
            )
            products = [line for line in loop if assembly.count(assembly.MULTIPLIES, [line])]
            # Each gets a register of its own to add to, so that none waits for another.
            alone = [re.sub(r"v\d+", "v0", line) for line in products * 16]
            alone = [line.replace("v0", f"v{16 + n % 16}", 1) for n, line in enumerate(alone)]
            taken, least = cycles(program, core, loop), cycles(program, core, alone) / 16
            work = sum(WORK[re.findall("|".join(WORK), line)[0]] for line in products)
            cells.append(f"{work / taken:.1f} ({least / taken:.0%})")
        print(f"| {layer} | {kind} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
