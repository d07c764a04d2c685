"""The options of a session and of a run. Most steer what atoll does not have, and are only kept."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class Configuration:
    """Remembers all that was set or called, so that it can be repeated on the real ONNX Runtime's."""

    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""

    def __init__(self) -> None:
        self._calls: list[tuple[str, tuple[object, ...]]] = []

    def _entry(self, method: str, key: str) -> str:
        found = [arguments[1] for name, arguments in self._calls if name == method and arguments[0] == key]
        if not found:
            raise RuntimeError(f"{type(self).__name__} has no configuration with the key {key!r}")
        return str(found[-1])


def _kept(name: str) -> Callable[..., None]:
    def method(self: Configuration, *arguments: object) -> None:
        self._calls.append((name, arguments))

    return method


class SessionOptions(Configuration):
    enable_cpu_mem_arena = True
    enable_mem_pattern = True
    enable_mem_reuse = True
    enable_profiling = False
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads = 0
    intra_op_num_threads = 0
    optimized_model_filepath = ""
    profile_file_prefix = "onnxruntime_profile_"
    use_deterministic_compute = False
    use_per_session_threads = True

    add_free_dimension_override_by_denotation = _kept("add_free_dimension_override_by_denotation")
    add_free_dimension_override_by_name = _kept("add_free_dimension_override_by_name")
    add_session_config_entry = _kept("add_session_config_entry")
    # These change the model or where it runs, and only the real ONNX Runtime can follow them.
    add_external_initializers = _kept("add_external_initializers")
    add_external_initializers_from_files_in_memory = _kept("add_external_initializers_from_files_in_memory")
    add_initializer = _kept("add_initializer")
    add_provider = _kept("add_provider")
    add_provider_for_devices = _kept("add_provider_for_devices")
    register_custom_ops_library = _kept("register_custom_ops_library")

    def get_session_config_entry(self, key: str) -> str:
        return self._entry("add_session_config_entry", key)

    def _sizes(self) -> dict[object, object]:
        """Of the dimensions that are fixed by name."""
        return {
            each[0]: each[1] for name, each in self._calls if name == "add_free_dimension_override_by_name"
        }

    def _unsupported(self) -> list[str]:
        return [name for name, _ in self._calls if not name.startswith(("add_free_", "add_session_"))]


class RunOptions(Configuration):
    only_execute_path_to_fetches = False
    terminate = False

    add_run_config_entry = _kept("add_run_config_entry")

    def get_run_config_entry(self, key: str) -> str:
        return self._entry("add_run_config_entry", key)
