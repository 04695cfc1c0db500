"""A frozen model is a snapshot: nothing in it leads back to the original, and its copies are as good as it."""

import copy
import pickle
import threading
import weakref
from functools import partial
from types import MethodType

import pytest
from frozen_support import Formula, assert_same, scaling, steps_of

import sparsenn

torch = pytest.importorskip("torch")
nn = torch.nn
prune = pytest.importorskip("torch.nn.utils.prune")
freeze = pytest.importorskip("sparsenn.torch").freeze
pytestmark = pytest.mark.filterwarnings("ignore:this frozen model runs none")


class Remembering(nn.Module):
    """Returns what a hook has stored."""

    def __init__(self):
        super().__init__()
        self.layer = scaling(2)
        self.seen = []

    def forward(self, x):
        self.layer(x)
        return self.seen.pop()

    def store(self, layer, args, y):
        self.seen.append(y)


def through_a_helper(model):
    def helper(y):
        model.seen.append(y)

    return lambda layer, args, y: helper(y)


def through_a_global(model):
    names = {"the_model": model, "same": lambda y: y}
    return eval("lambda layer, args, y: the_model.seen.append(same(y))", names)


def through(value, use):
    return lambda layer, args, y: use(value, y)


HOOKS = {
    "closure": lambda model: lambda layer, args, y: model.seen.append(y),
    "default": lambda model: lambda layer, args, y, *, owner=model: owner.seen.append(y),
    "method": lambda model: model.store,
    "partial": lambda model: partial(lambda owner, layer, args, y: owner.seen.append(y), model),
    "helper": through_a_helper,
    "global": through_a_global,
    "list": lambda model: through(model.seen, list.append),
    "builtin method": lambda model: through(model.seen.append, lambda append, y: append(y)),
    "weak reference": lambda model: through(weakref.ref(model), lambda owner, y: owner().seen.append(y)),
    "outside container": lambda model: through({"owner": model}, lambda own, y: own["owner"].seen.append(y)),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_reaches_the_copy(name):
    stock = Remembering()
    stock.layer.register_forward_hook(HOOKS[name](stock))
    stock(torch.ones(1, 1))
    frozen = freeze(stock)
    assert [frozen(torch.full((1, 1), x)).item() for x in (3.0, 4.0, 5.0)] == [6, 8, 10]
    assert copy.deepcopy(frozen)(torch.ones(1, 1)).item() == 2
    assert stock.seen == frozen.seen == []


def test_a_hook_still_reaches_what_is_outside_the_model():
    stock = nn.Sequential(scaling(2))
    outputs = []
    calls = 0

    def hook(layer, args, y):
        nonlocal calls
        calls += len(stock)
        outputs.append(y)

    stock[0].register_forward_hook(hook)
    freeze(stock)(torch.ones(1, 1))
    assert (calls, outputs) == (1, [2])


def test_a_patched_forward_uses_the_copys_weights():
    stock = nn.Sequential(scaling(2))
    original = stock[0].forward
    stock[0].forward = MethodType(lambda self, x: original(x) + 1, stock[0])
    frozen = freeze(stock)
    stock[0].weight.data.zero_()
    assert frozen(torch.ones(1, 1)).item() == 3
    assert steps_of(frozen, torch.ones(1, 1))


class Shared(nn.Linear):
    def __deepcopy__(self, memo):
        return self


class Rebuilt(nn.Linear):
    def __reduce__(self):
        return Rebuilt, (1, 1, False)


@pytest.mark.parametrize("kind", [Shared, Rebuilt])
def test_a_module_that_copies_itself_is_copied_all_the_same(kind):
    stock = nn.Sequential(kind(1, 1, bias=False))
    stock[0].weight.data.fill_(2)
    stock[0].lock = threading.Lock()
    frozen = freeze(stock)
    assert stock[0].training
    assert stock[0].weight.requires_grad
    stock[0].weight.data.zero_()
    assert frozen(torch.ones(1, 1)).item() == 2
    assert steps_of(frozen, torch.ones(1, 1)) == ["linear"]


class Merging(nn.Linear):
    def train(self, mode=True):
        self.weight.data += -1 if mode else 1
        return super().train(mode)


def test_an_override_of_train_runs_once():
    stock = Merging(1, 1, bias=False)
    stock.weight.data.fill_(2)
    frozen = freeze(stock)
    twins = [frozen, frozen.eval(), freeze(frozen), copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))]
    assert [twin(torch.ones(1, 1)).item() for twin in twins] == [3] * 5
    assert stock.weight.item() == 2


def test_a_pruned_encoder_layer_adds_its_float_mask():
    stock = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    prune.l1_unstructured(stock.linear1, "weight", 0.9)
    x = torch.randn(2, 6, 32)
    mask = -0.5 * (torch.arange(6)[:, None] - torch.arange(6)).abs()
    frozen = freeze(stock)
    with torch.no_grad():
        torch.testing.assert_close(frozen(x, mask), stock(x, mask))
    assert any(step.startswith("linear") for step in steps_of(frozen, x, mask))


def test_a_pruned_encoder_adds_its_float_padding_mask():
    stock = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1).eval()
    prune.l1_unstructured(stock.layers[0].linear1, "weight", 0.9)
    x = torch.randn(2, 6, 32)
    padding = -1.0 * (torch.arange(6) >= torch.tensor([[6], [3]]))
    with torch.no_grad():
        torch.testing.assert_close(freeze(stock)(x, None, padding), stock(x, None, padding))


def without_its_hook(frozen):
    """As the first release pickled a pruned model."""
    _, (plain,) = frozen.__reduce_ex__(2)
    plain._forward_pre_hooks.clear()
    return freeze(plain)


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), without_its_hook])
def test_copies_of_a_pruned_model_are_sparse(twin_of):
    stock = prune.l1_unstructured(nn.Linear(64, 48), "weight", 0.9)
    x = torch.rand(5, 64) + 1
    frozen = freeze(stock)
    frozen(x)
    assert b"_frozen" not in pickle.dumps(frozen)
    twin = twin_of(frozen)
    torch.testing.assert_close(twin(x), stock(x))
    with sparsenn.trace() as decisions:
        twin(x)
    assert [(each.reason, each.path) for each in decisions] == [("frozen: linear", "sparse")]


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("convert", "is_taken"),
    [
        (torch.jit.script, False),
        (lambda model: torch.jit.trace(model, torch.ones(2, 4)), False),
        (lambda model: nn.Sequential(torch.jit.script(model), scaling_by_identity()), True),
        (torch.fx.symbolic_trace, True),
        (lambda model: torch.compile(model, backend="eager"), True),
        (lambda model: nn.Sequential(freeze(model)), True),
        (lambda model: nn.Sequential(nn.utils.parametrizations.weight_norm(model[0]), nn.ReLU()), None),
    ],
)
def test_models_that_other_tools_made(convert, is_taken):
    stock = layers()
    x = torch.randn(2, 4)
    expected = stock(x)
    frozen = freeze(convert(stock))
    stock[0].bias.data.add_(1)
    for model in (frozen, copy.deepcopy(frozen)):
        torch.testing.assert_close(model(x), expected)
        assert is_taken is None or bool(steps_of(model, x)) == is_taken


def scaling_by_identity():
    layer = nn.Linear(4, 4, bias=False)
    nn.init.eye_(layer.weight)
    return layer


def test_a_weight_that_a_list_also_holds_is_frozen_there_too():
    layer = nn.Linear(4, 4)
    stock = Formula(lambda m, x: torch.nn.functional.linear(x, m.weights[0]), layer=layer, weights=[layer.weight])
    frozen = freeze(stock)
    assert frozen.weights[0] is frozen.layer.weight
    assert_same(frozen, stock, torch.randn(2, 4))
