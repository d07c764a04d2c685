"""What can be told of NVIDIA's GPUs without starting their driver, which is slow and outlives no fork."""

import os

# The files of a card, of two generations of Jetson, and of WSL.
_SIGNS = ("/dev/nvidiactl", "/dev/nvhost-gpu", "/dev/nvgpu", "/usr/lib/wsl/lib/libcuda.so.1")


def has_gpu() -> bool:
    """Whether a driver is there, and the user has not hidden every GPU."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(map(os.path.exists, _SIGNS))


def skip_inherited_exit_handlers() -> None:
    """In a forked child, which has the driver's exit handlers but not the memory that they work on.

    Handlers run in reverse order, after Python has flushed its files, and this one is given the exit status.
    """
    from atoll.system.memory import process

    process.on_exit(process._exit, None)


def gpu_setup() -> str:
    """Text that changes with the driver, the cards and their numbering."""
    from glob import glob

    facts = [os.environ.get(name, "") for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")]
    for path in sorted((*glob("/sys/module/nvidia/version"), *glob("/sys/bus/pci/drivers/nvidia/*/device"))):
        with open(path) as file:
            facts.append(file.read().strip())
    return " ".join(facts)
