"""`InferenceSession`."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any

from .._arguments import flag
from .._model.workspace import Workspace
from .._ops.frozen.weights import Precision, check_precision
from ._loading import load, warn_of_slow_operators
from ._options import CPU_PROVIDER, EXTERNAL_FOLDER_ENTRY, RunOptions, SessionOptions, check_providers, checked_options
from ._reading import read_model
from ._running import Runner
from ._signature import ModelMetadata, NodeArg
from ._stage import Settings

PADDING_THRESHOLD = -10_000.0  # what BERT's first exports add to the scores of padding


class InferenceSession:
    """An ONNX model, checked and optimised, with its weights packed. Threads may share it.

    It takes ONNX Runtime's arguments. With `skip_padding`, the tokens that attention masks exclude aren't computed,
    and the outputs at their positions are finite but unspecified. With `precision="int16"`, linear layers multiply
    16-bit integers.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        skip_padding: bool = False,
        precision: Precision = "float32",
    ) -> None:
        options = checked_options(sess_options)
        check_providers(providers, provider_options)
        check_precision(precision)
        self._settings = Settings(
            workspace=Workspace(),
            padding_threshold=PADDING_THRESHOLD if flag("InferenceSession: skip_padding", skip_padding) else None,
            max_threads=int(options.intra_op_num_threads) or None,
            precision=precision,
        )
        file = read_model(path_or_bytes, options._entries.get(EXTERNAL_FOLDER_ENTRY))
        self._inputs = {each.name: each for each in file.inputs}
        self._overridable = {each.name: each for each in file.overridable}
        self._outputs = file.outputs
        self._output_positions = {each.name: position for position, each in enumerate(file.outputs)}
        self._metadata = file.metadata
        self._unfolded = file.body if file.overridable else None  # to fold again when an initializer is fed
        self._overriding_runners: dict[frozenset[str], Runner] = {}  # by the initializers that are fed
        self._runner = load(file.body, file.inputs, self._settings)
        warn_of_slow_operators(self._runner)

    def get_inputs(self) -> list[NodeArg]:
        """Return each input's `name`, `type` and `shape`."""
        return [each.node_arg() for each in self._inputs.values()]

    def get_outputs(self) -> list[NodeArg]:
        """Return each output's `name`, `type` and `shape`."""
        return [each.node_arg() for each in self._outputs]

    def get_modelmeta(self) -> ModelMetadata:
        """Return the file's producer, descriptions, version and `custom_metadata_map`."""
        return copy.deepcopy(self._metadata)

    def get_providers(self) -> list[str]:
        """Return the execution providers in use, of which there is only the CPU's."""
        return [CPU_PROVIDER]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Return the named outputs, or all of them, as new arrays. `input_feed` has arrays or lists, by name."""
        if run_options is not None:
            _check_run_options(run_options)
        positions = self._positions(output_names) if output_names else None
        if type(input_feed) is not dict and not isinstance(input_feed, Mapping):
            raise TypeError(f"run: input_feed must be a dict of arrays by name, got a {type(input_feed).__name__}")
        if input_feed.keys() == self._inputs.keys():
            results = self._runner.run({name: each.checked(input_feed[name]) for name, each in self._inputs.items()})
        else:
            results = self._run_with_optional_inputs(input_feed)
        if positions is None:
            return results
        chosen = []
        for count, position in enumerate(positions):
            is_repeated = position in positions[:count]  # an output that is named twice gets its own array
            chosen.append(copy.deepcopy(results[position]) if is_repeated else results[position])
        return chosen

    def _positions(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str | Mapping):
            raise TypeError(f"run: output_names must be a list of names or None, got {names!r}")
        for name in names:
            if name not in self._output_positions:
                raise ValueError(f"run: the model has no output {name!r}; choose from {list(self._output_positions)}")
        return [self._output_positions[name] for name in names]

    def _run_with_optional_inputs(self, feed: Mapping[str, Any]) -> list[Any]:
        """A feed may leave out an optional input, and may give an initializer that the file lists as an input."""
        missing = [name for name, each in self._inputs.items() if name not in feed and each.kind != "optional_type"]
        if missing:
            raise ValueError(f"run: input_feed lacks the inputs {missing}; it has {list(feed)}")
        for name in feed:
            if name not in self._inputs and name not in self._overridable:
                raise ValueError(f"run: the model has no input {name!r}; its inputs are {list(self._inputs)}")
        overridden = frozenset(feed.keys() & self._overridable.keys())
        inputs = [*self._inputs.values(), *[self._overridable[name] for name in sorted(overridden)]]
        values = {each.name: each.checked(feed.get(each.name)) for each in inputs}
        if self._unfolded is None or not overridden:
            return self._runner.run(values)
        if overridden not in self._overriding_runners:
            self._overriding_runners[overridden] = load(self._unfolded, inputs, self._settings)
        return self._overriding_runners[overridden].run(values)


def _check_run_options(options: object) -> None:
    if not isinstance(options, RunOptions):
        raise TypeError(f"run: run_options must be a sparsenn.onnx.RunOptions, got {options!r}")
    if options.terminate:
        raise ValueError("run: run_options.terminate is set, so the call didn't start")
