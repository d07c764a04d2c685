"""NVIDIA GPUs. `generating` writes PTX and needs LLVM; `running` launches it and needs the driver."""

from atoll.devices.cuda.device import CudaDevice

__all__ = ["CudaDevice"]
