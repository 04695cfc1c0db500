"""Makes a model that has been read ready to run, before any feed has come."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ._folding import fold_constants
from ._guards import Findings
from ._nodes import Body
from ._rounding import keep_tied_weights
from ._running import Runner
from ._signature import Declared
from ._stage import Settings
from ._tensors import require_model_memory
from ._translation import axis_symbol

_GUESSED_SIZES = (64, 224, 2)  # of the free axes, tried in turn until the model takes one

# The operators that `onnx.reference` runs in a few calls of NumPy, by how their names start.
_QUICK_IN_REFERENCE = (
    *("Acos", "Asin", "Atan", "Cosh", "Sinh", "Tan", "Celu", "Selu", "Softsign", "Shrink", "ThresholdedRelu", "Bit"),
    *("ArgM", "Compress", "CumSum", "EyeLike", "Hardmax", "NonZero", "ReduceLogSum", "SpaceToDepth", "TopK"),
    *("Bernoulli", "Dropout", "Random"),
    *("Cast", "DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"),
    *("Concat", "Identity", "Sequence", "SplitToSequence"),
)


def _guessed_feed(inputs: Sequence[Declared], free_size: int) -> tuple[dict[str, Any], Findings]:
    """Return zeros that take no memory, and what the file says of their sizes."""
    findings = Findings(is_made_up=True)
    feed: dict[str, Any] = {}
    first_with_name: dict[str, str] = {}
    for declared in inputs:
        feed[declared.name] = None
        if declared.shape is None:
            continue
        shape = [size if isinstance(size, int) else free_size for size in declared.shape]
        feed[declared.name] = np.broadcast_to(np.zeros((), declared.dtype), shape)
        for axis, size in enumerate(declared.shape):
            name = axis_symbol(declared.name, axis)
            findings.example[name] = shape[axis]
            if isinstance(size, int):
                findings.merge(size, name)
            elif size is not None:  # axes that share a dim_param are equal
                findings.merge(first_with_name.setdefault(size, name), name)
    return feed, findings


def _translate_ahead(runner: Runner, inputs: Sequence[Declared]) -> None:
    """Translate the first stage for guessed sizes. If the model takes none of them, that waits for a feed."""
    if any(each.dtype is not None and each.shape is None for each in inputs):
        return
    is_fixed = all(isinstance(size, int) for each in inputs for size in each.shape or ())
    for free_size in _GUESSED_SIZES:
        feed, findings = _guessed_feed(inputs, free_size)
        try:
            runner.translate(position=0, example=feed, findings=findings)
        except ValueError:
            if is_fixed and not findings.specialised_inputs:  # no feed could do better, so fail now
                raise
        else:
            return


def load(body: Body, inputs: Sequence[Declared], settings: Settings) -> Runner:
    """Return a runner of the main graph. Any of the `inputs` takes the place of a constant of its name."""
    for each in inputs:
        if each.dtype is not None:
            least_cells = math.prod([size for size in each.shape or () if isinstance(size, int)])
            require_model_memory(f"the input {each.name!r} of shape {each.shape}", least_cells * each.dtype.itemsize)
    names = tuple([each.name for each in inputs])
    constants = {name: weight for name, weight in body.constants.items() if name not in names}
    body = fold_constants(replace(body, inputs=names, constants=constants), {})
    if settings.precision == "int16":
        keep_tied_weights(body)
    runner = Runner(body, settings, body.outputs)
    _translate_ahead(runner, inputs)
    return runner


def warn_of_slow_operators(runner: Runner) -> None:
    operators = {node.proto.op_type for node in runner.reference_nodes()}
    slow = sorted(operator for operator in operators if not operator.startswith(_QUICK_IN_REFERENCE))
    if slow:
        warnings.warn(
            f"sparsenn has no step for this model's {', '.join(slow)}, which will run slowly in onnx.reference; "
            "`sparsenn profile` shows what that costs",
            stacklevel=3,
        )
