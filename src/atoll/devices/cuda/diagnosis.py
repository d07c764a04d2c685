"""Saying which GPUs there are, and why any cannot be used."""

from __future__ import annotations

from atoll.errors import DeviceError
from atoll.system import nvidia


def survey() -> list[str]:
    """A line for each GPU, or one that says what is missing."""
    if not nvidia.has_gpu():
        return ["none found"]
    try:
        from atoll.devices.cuda.running.gpu import gpu_count, open_gpu

        count = gpu_count()
    except DeviceError as error:
        return [str(error)]
    lines = []
    for index in range(count):
        try:
            gpu = open_gpu(index)
            state = (
                f"{gpu.name}, {gpu.card.multiprocessors} multiprocessors, code for sm_{gpu.card.generation}"
            )
        except DeviceError as error:
            state = str(error)
        lines.append(f"cuda:{index}: {state}")
    return lines or ["the driver shows none"]
