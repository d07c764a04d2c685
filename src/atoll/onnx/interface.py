"""The names that `onnxruntime` has."""

from atoll.onnx.binding import IOBinding
from atoll.onnx.description import ModelMetadata, NodeArg
from atoll.onnx.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from atoll.onnx.providers import CPU, get_available_providers
from atoll.onnx.real import VERSION, real_module
from atoll.onnx.session import InferenceSession
from atoll.onnx.values import OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]


def get_device() -> str:
    return "CPU" if get_available_providers() == [CPU] else real_module().get_device()


def get_version_string() -> str:
    return VERSION


def set_default_logger_severity(severity: int) -> None:
    """atoll logs through `logging`, and as much as `atoll.set_verbosity` says."""


def disable_telemetry_events() -> None:
    """atoll has no telemetry."""


set_default_logger_verbosity = set_default_logger_severity
enable_telemetry_events = disable_telemetry_events
