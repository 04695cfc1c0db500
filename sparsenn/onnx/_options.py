"""ONNX Runtime's options and providers, under its names."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

from .._arguments import integer

CPU_PROVIDER = "CPUExecutionProvider"
EXTERNAL_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"

# Configuration entries that would write a file, unless they are empty or "0".
_REFUSED_ENTRIES = (
    "ep.context_enable",
    "session.collect_node_memory_stats_to_file",
    "session.debug_layout_transformation",
    "session.optimized_model_external_initializers_file_name",
    "session.save_external_prepacked_constant_initializers",
    "session.save_model_format",
)


class GraphOptimizationLevel(IntEnum):
    """Accepted and ignored: every model is fully optimised."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Accepted and ignored: steps run in order, each on all of the session's threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


def _refuse_change(option: str) -> NoReturn:
    raise ValueError(f"{option} would change the model, which sparsenn doesn't do; edit the file with the onnx package")


def _look_up(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise ValueError(f"the options have no configuration entry {key!r}; add it first")
    return entries[key]


@dataclass(slots=True, kw_only=True)
class SessionOptions:
    """A session's settings. `intra_op_num_threads` bounds its threads, and 0 leaves that to `get_num_threads`.

    Options that only tune or log are ignored. Those that would change the model or write a file raise.
    """

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: int = 0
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
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        if key in _REFUSED_ENTRIES and value not in ("", "0"):
            raise ValueError(f"the configuration entry {key!r} would write a file, which sparsenn doesn't do; drop it")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _look_up(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        _refuse_change("add_free_dimension_override_by_name")

    def add_free_dimension_override_by_denotation(self, denotation: str, value: int) -> None:
        _refuse_change("add_free_dimension_override_by_denotation")

    def add_initializer(self, name: str, value: Any) -> None:
        _refuse_change("add_initializer")

    def add_external_initializers(self, names: Any, values: Any) -> None:
        _refuse_change("add_external_initializers")

    def add_external_initializers_from_files_in_memory(self, names: Any, buffers: Any, lengths: Any) -> None:
        _refuse_change("add_external_initializers_from_files_in_memory")

    def register_custom_ops_library(self, path: str) -> None:
        _refuse_change("register_custom_ops_library")


@dataclass(slots=True, kw_only=True)
class RunOptions:
    """One call's settings. A call that starts while `terminate` is set raises, and the others are ignored."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _look_up(self._entries, key)

    def add_active_adapter(self, adapter: Any) -> None:
        _refuse_change("add_active_adapter")


def get_available_providers() -> list[str]:
    """Return the execution providers, of which there is only the CPU's."""
    return [CPU_PROVIDER]


def get_device() -> str:
    """Return the device that models run on."""
    return "CPU"


def checked_options(options: object) -> SessionOptions:
    """Return a session's options, or raise if they ask for what it doesn't do."""
    if options is None:
        return SessionOptions()
    if not isinstance(options, SessionOptions):
        raise TypeError(f"InferenceSession: sess_options must be a sparsenn.onnx.SessionOptions, got {options!r}")
    integer("SessionOptions: intra_op_num_threads", options.intra_op_num_threads, 0)
    if options.optimized_model_filepath:
        raise ValueError(
            f"SessionOptions: optimized_model_filepath is {options.optimized_model_filepath!r}, "
            "but sparsenn writes no optimised model; leave it empty"
        )
    if options.enable_profiling:
        raise ValueError("SessionOptions: enable_profiling would write a file; run `sparsenn profile` instead")
    return options


def _provider_name(provider: object) -> str:
    match provider:
        case str(name) | (str(name), dict()):
            return name
    raise TypeError(f"InferenceSession: a provider must be a name or a (name, options) tuple, got {provider!r}")


def check_providers(providers: object, provider_options: object) -> None:
    """Check that both have one of ONNX Runtime's forms, and warn of any provider but the CPU's."""
    if providers is None:
        return
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise TypeError(f"InferenceSession: providers must be a list, such as [{CPU_PROVIDER!r}], got {providers!r}")
    if provider_options is not None:
        if not isinstance(provider_options, Sequence) or len(provider_options) != len(providers):
            raise ValueError(
                f"InferenceSession: provider_options must have a dict for each provider, got {provider_options!r}"
            )
        providers = list(zip(providers, provider_options, strict=True))
    for name in dict.fromkeys(map(_provider_name, providers)):
        if name != CPU_PROVIDER:
            message = f"Specified provider {name!r} is not in available provider names; sparsenn uses {CPU_PROVIDER!r}"
            warnings.warn(message, stacklevel=3)
