"""Starting a program on the drop-ins. The small wheel has this too, so it needs no library."""

import os
import shutil
import sys
from collections.abc import Sequence


def launch(program: Sequence[str]) -> None:
    from atoll import onnx, tflite

    if program[0].startswith("-") or os.path.exists(program[0]):
        command = [sys.executable, *program]
    elif found := shutil.which(program[0]):
        command = [found, *program[1:]]
    else:
        raise FileNotFoundError(f"{program[0]} is neither a file nor a command; for a module, use -m")
    tflite.install()
    onnx.install()
    # The program takes this process's place, so its arguments, signals and exit code are its own.
    os.execv(command[0], command)
