"""ONNX Runtime's options. Those that concern only its insides are kept, and change nothing."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

from tunecli.errors import UsageError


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


@dataclass(slots=True, eq=False)
class SessionOptions:
    intra_op_num_threads: int = 0
    """The threads of one call. Zero is all usable cores."""
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    dims: dict[str, int] = field(default_factory=dict, init=False)
    """The axes that were given a size by name."""
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.dims[name] = int(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """The axis stays open, which serves that size as well."""

    def add_session_config_entry(self, key: str, value: str) -> None:
        if (key, value) == ("session.load_model_format", "ORT"):
            _refuse("the ORT format", "give the ONNX file that the model was converted from")
        if key == "session.model_external_initializers_file_folder_path":
            _refuse(key, "give the model by its path, with its data beside it")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_initializer(self, *weights: Any) -> NoReturn:
        _refuse("weights from outside the model", "put them in the model, or feed them as inputs")

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer

    def register_custom_ops_library(self, path: Any) -> NoReturn:
        _refuse("a library of custom operators", "run this model in ONNX Runtime")


@dataclass(slots=True, eq=False)
class RunOptions:
    terminate: bool = False
    """Refuses the calls that start while it is set, and ends those that are in a `Loop`."""
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: Any) -> NoReturn:
        _refuse("a LoRA adapter", "merge it into the model's weights")


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"the options have no config entry {key!r}")
    return entries[key]


def _refuse(what: str, remedy: str) -> NoReturn:
    raise UsageError(f"tunecli cannot use {what}; {remedy}")


seeds: list[int] = []
"""Those that the program has set."""


def set_seed(seed: int) -> None:
    """A model that draws random numbers says, in each later session, that they do not repeat."""
    seeds[:] = [seed]


def _ignore(*arguments: Any, **options: Any) -> None:
    """It concerns ONNX Runtime's logging, telemetry or libraries, which tunecli does not have."""


set_default_logger_severity = set_default_logger_verbosity = _ignore
disable_telemetry_events = enable_telemetry_events = preload_dlls = _ignore
