"""Plans, and the cache that makes a repeated call skip validating, pricing and sizing.

    operands, options -> key -> cached Plan -> (measure the values -> a second cached Plan) -> run

A plan is a pure function of its key and the settings, and is drafted from `Form`s alone. So it holds no user array,
and no result depends on what is in the cache.
"""

from collections.abc import Callable, Hashable, Sequence
from pickle import dumps
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.runtime.describing import Describer

from .._runtime import settings
from .._storage.forms import Form
from .._storage.operands import operand
from .._storage.out import check_out, plain_out
from .._storage.sampling import estimate_nonzeros, is_quick_to_sample
from .._storage.sparse import Sparse, coarse
from .dispatch import Choice, NeedsDensePath, Quote, Request, Run, check_forced, check_path
from .trace import Decision, is_tracing, record, untraced

MOST_PLANS = 2048
# Sampling an operand must be able to save this long, and this share of the call.
_WORTH_SAMPLING_SECONDS = 6e-6
_WORTH_SAMPLING_SHARE = 1 / 8
_LARGE_CELLS = 1 << 16
_ARRAY = np.ndarray
_describer = Describer()


class Plan(NamedTuple):
    """What the cache holds. Either it can `run`, or it must `measure` the values first, which keys one that can."""

    run: Run | None = None
    choice: Choice | None = None
    measure: Callable[..., Hashable] | None = None
    sampled: tuple[int, ...] = ()  # the operands whose nonzeros `measure` estimates


class _Call(NamedTuple):
    """The arguments of a call that has to be planned."""

    operands: Sequence[Any]
    options: tuple[Any, ...]
    path: Any
    out: Any
    out_format: Any


class _Cache:
    """The plans. Each access is one operation on a dict, so it needs no lock, which a fork could leave held."""

    def __init__(self) -> None:
        self.plans: dict[Hashable, Plan] = {}

    def start_afresh(self) -> None:
        """Replace the dict. A thread that is drafting under the old settings still adds to the old one."""
        self.plans = {}


cache = _Cache()
settings.listeners.append(cache.start_afresh)


def _traced_density(lead: Form | float | None, operands: Sequence[Any]) -> float | None:
    """Return the density of the operand that decided. It is measured again, since the plan's is rounded."""
    if not isinstance(lead, Form):
        return lead
    x = operands[lead.position]
    return (x.entries if isinstance(x, Sparse) else estimate_nonzeros(x)) / max(lead.size, 1)


class Planner:
    """Runs the calls of one op. `draft(request, *forms, *options)` checks them, and returns the `Choice`.

    `operands` names the array arguments; a name that ends in "?" may be None. The nonzeros of a dense one that is
    `sampled` are estimated if they could change the choice, which in an op that `is_eager` they usually do. With
    `in_place`, `out` may be the first.
    """

    def __init__(
        self,
        op: str,
        draft: Callable[..., Choice],
        *operands: str,
        sampled: Sequence[str] = (),
        is_eager: bool = False,
        in_place: bool = False,
    ) -> None:
        self._op = op
        self._draft = draft
        self._is_eager = is_eager
        self._in_place = in_place
        self._names = [name.removesuffix("?") for name in operands]
        self._is_optional = [name.endswith("?") for name in operands]
        self._sampled = [self._names.index(name) for name in sampled]

    def run(
        self, operands: tuple[Any, ...], options: tuple[Any, ...], path: Any, out: Any, out_format: Any, *values: Any
    ) -> Any:
        """Run a call by its cached plan, which is drafted first if there is none.

        `options` are unchecked, and part of the key. `values`, such as a seed, go straight to the plan's run.
        """
        described: Hashable = _describer.describe(operands, out, options)
        if described is None:
            if out is not None and type(out) is not _ARRAY:
                return self._run_into_array_like(operands, options, path, out, out_format, values)
            operands, described = self._described_in_python(operands, out, options)
        is_quote = type(path) is Quote
        if is_quote:
            path = path.path

        key = (self, path, out_format, described)
        try:
            plan = cache.plans[key]
        except (KeyError, TypeError):  # TypeError: the key is unhashable
            plan = self._plan(key, _Call(operands, options, path, out, out_format))
        if plan.measure is not None:
            findings = plan.measure(*operands, *values)
            measured = _cached((key, findings))
            if measured is None:
                measured = self._plan(
                    (key, findings), _Call(operands, options, path, out, out_format), plan.sampled, findings
                )
            plan = measured
        if out is not None:
            check_out(out, operands, self._in_place)
        if is_quote:
            return plan.choice

        run = plan.run
        assert run is not None
        decision = self._decision(plan.choice, operands) if is_tracing() else None  # before `run` overwrites an operand
        try:
            results = run(out, *operands, *values)
        except NeedsDensePath as refusal:
            with untraced():
                results = self.run(operands, options, "dense", out, out_format, *values)
            decision = decision and decision._replace(path="dense", reason=str(refusal))
        if decision is not None:
            record(decision, plan.choice)
        return results

    def _decision(self, choice: Choice | None, operands: Sequence[Any]) -> Decision:
        assert choice is not None
        return Decision(self._op, choice.path, _traced_density(choice.lead, operands), choice.reason)

    def _run_into_array_like(
        self, operands: Sequence[Any], options: tuple[Any, ...], path: Any, out: Any, out_format: Any, values: Any
    ) -> Any:
        """Run a call whose `out` is no plain array, such as a subclass, on a plain view of it."""
        checked, _ = self._described_in_python(operands, None, ())  # a Dask operand's error comes before `out`'s
        results = self.run(checked, options, path, plain_out(out), out_format, *values)
        if type(path) is Quote:
            return results
        return (out, *results[1:]) if isinstance(results, tuple) else out

    def _described_in_python(
        self, operands: Sequence[Any], out: Any, options: tuple[Any, ...]
    ) -> tuple[tuple[Any, ...], Any]:
        """Return the validated operands, and a key for them. Plain arrays are validated only on a cache miss."""
        checked = list(operands)
        parts: list[Any] = [out is not None and (out.shape, out.dtype)]
        for at, x in enumerate(operands):
            if x is not None and type(x) is not _ARRAY and type(x) is not Sparse:
                checked[at] = x = operand(self._names[at], x)
            parts.append((x.shape, x.strides, x.dtype) if type(x) is _ARRAY else x and x.key)
        try:  # Pickled, options are told apart by type too: True, 1 and 1.0 are equal, but not equally valid.
            return tuple(checked), (options and dumps(options), *parts)
        except Exception:
            return tuple(checked), []  # unhashable, so never cached

    def _form(self, at: int, x: Any) -> Form | None:
        if x is None and self._is_optional[at]:
            return None
        return Form.of(x if type(x) is Sparse else operand(self._names[at], x), at)

    def _plan(self, key: Hashable, call: _Call, sampled: tuple[int, ...] = (), findings: Any = None) -> Plan:
        """Draft a plan and cache it. `findings` are the `sampled` operands' nonzeros, or what a survey returned."""
        plans = cache.plans
        check_path(call.path)
        forms = [self._form(at, x) for at, x in enumerate(call.operands)]
        request = Request(
            path=call.path,
            out=None if call.out is None else Form.of(call.out),
            out_format=call.out_format,
            findings=None if sampled else findings,
        )

        def draft(entries: dict[int, int]) -> Choice:
            counted = [x.with_entries(entries[x.position]) if x and x.position in entries else x for x in forms]
            leads = [x for x in counted if x and x.position in entries]
            return self._draft(request._replace(leads=leads), *counted, *call.options)

        if findings is not None:
            plan = _ready(draft(dict(zip(sampled, findings, strict=True)) if sampled else {}))
        else:
            candidates = [x for x in forms if x and x.position in self._sampled and not x.is_sparse]
            is_eager = self._is_eager and _are_worth_sampling_at_once(candidates, call.operands)
            positions = [x.position for x in candidates]
            plan = _sampling(positions) if is_eager else _first_plan(draft, positions)
        if plan.choice is not None:
            check_forced(call.path, plan.choice)
        _keep(plans, key, plan)
        return plan


def _cached(key: Hashable) -> Plan | None:
    try:
        return cache.plans.get(key)
    except TypeError:
        return None


def _keep(plans: dict[Hashable, Plan], key: Hashable, plan: Plan) -> None:
    if len(plans) >= MOST_PLANS:
        plans.clear()
    try:
        plans[key] = plan
    except TypeError:
        return


def _ready(choice: Choice) -> Plan:
    return Plan(run=choice.prepare(), choice=choice)


def _sampling(positions: Sequence[int]) -> Plan:
    """Return a plan that first estimates the nonzeros of the operands at these positions."""

    def measure(*operands: Any) -> Hashable:
        return tuple([coarse(estimate_nonzeros(operands[at])) for at in positions])

    return Plan(measure=measure, sampled=tuple(positions))


def _are_worth_sampling_at_once(candidates: Sequence[Form], operands: Sequence[Any]) -> bool:
    """Return whether the operands are so large that sampling them costs less than drafting to see if it pays."""
    is_large = sum([x.size for x in candidates]) >= _LARGE_CELLS
    return is_large and all(is_quick_to_sample(operands[x.position]) for x in candidates)


def _first_plan(draft: Callable[[dict[int, int]], Choice], candidates: Sequence[int]) -> Plan:
    """Return the plan for full operands, or one that samples those `candidates` whose zeros could matter.

    To tell, each is drafted again as all zeros.
    """
    try:
        full = draft({})
    except MemoryError:
        if not candidates:
            raise
        return _sampling(candidates)  # with fewer entries it may fit, and if not, the error states the true size
    if full.survey is not None:
        return Plan(measure=full.survey)
    worth_it = full.seconds - max(_WORTH_SAMPLING_SECONDS, full.seconds * _WORTH_SAMPLING_SHARE)
    positions = [at for at in candidates if worth_it > 0 and draft({at: 0}).seconds < worth_it]
    return _sampling(positions) if positions else _ready(full)
