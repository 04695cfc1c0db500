"""Whatever a model's code does, and whatever it is called with, a frozen model acts as the stock one."""

import copy
import random
import threading
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from frozen_support import Formula, assert_same, captures, encoder, scaling, steps_of

import sparsenn

torch = pytest.importorskip("torch")
nn = torch.nn
freeze = pytest.importorskip("sparsenn.torch").freeze
pytestmark = pytest.mark.filterwarnings("ignore:this frozen model runs none", "ignore:.*(nested|[sS]parse).* tensor")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def failing_backend(monkeypatch):
    """Makes every capture of a graph with `expand_as` fail."""
    capture = pytest.importorskip("sparsenn.torch._frozen.capture")
    backend = capture.backend

    def fail_on_expand_as(module, inputs):
        if "expand_as" in module.code:
            raise KeyError("a fault of ours")
        return backend(module, inputs)

    monkeypatch.setattr(capture, "backend", fail_on_expand_as)


@pytest.mark.usefixtures("failing_backend")
def test_a_failed_capture_runs_no_code_twice():
    log = []

    def forward(m, x):
        x /= 255
        log.append("called")
        if x.sum() > 0:
            x = m.layer(x)
        return m.table[:, : x.shape[1]].expand_as(x) * x

    frozen = freeze(Formula(forward, layer=scaling(2), table=nn.Parameter(torch.ones(1, 4))))
    for calls in range(1, 5):
        x = torch.full((1, 1), 255.0)
        assert (frozen(x).item(), x.item(), len(log)) == (2, 1, calls)
    assert steps_of(frozen, x) == ["linear"]


def test_a_hook_that_fills_a_list_stops_being_captured():
    outputs = []
    stock = nn.Sequential(scaling(2), scaling(3))
    stock[0].register_forward_hook(lambda layer, args, y: outputs.append(y))
    frozen = freeze(stock)
    x = torch.ones(1, 1)
    for _ in range(30):
        frozen(x)
    before = captures()
    assert "linear" in steps_of(frozen, x)
    assert captures() == before
    assert outputs == [2] * 31


def test_an_error_of_the_models_runs_no_code_twice():
    log = []

    def forward(m, x):
        log.append("called")
        return m.layer(x.add_(1))

    x = torch.zeros(2, 3)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        freeze(Formula(forward, layer=scaling(2)))(x)
    assert (len(log), x.max().item()) == (1, 1)


def picky(m, x, option=None):
    if x.shape[0] == 7:
        raise ValueError("not seven")
    if option == "skip":
        return x
    for _ in range(2 if option == "loop" else 0):
        x = x if x.sum() > 0 else -x
    return torch.nn.functional.linear(x, m.weight).relu()


ODD_CALLS = {
    "sparse": lambda model: model(torch.eye(4).to_sparse()),
    "csr": lambda model: model(torch.eye(4).to_sparse_csr()),
    "nested": lambda model: model(torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)])).unbind(),
    "wrong width": lambda model: model(torch.ones(2, 5)),
    "wrong type": lambda model: model(torch.ones(2, 4).double()),
    "refused": lambda model: model(torch.ones(7, 4)),
    "not a tensor": lambda model: model(np.ones((2, 4), np.float32)),
    "nothing to do": lambda model: model(torch.ones(2, 4), "skip"),
    "break in a loop": lambda model: model(torch.ones(2, 4), "loop"),
}


def outcome(call, model):
    try:
        with torch.no_grad():
            return call(model)
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("is_first", [False, True])
def test_an_odd_input_doesnt_switch_the_model_off(is_first):
    stock = Formula(picky, weight=nn.Parameter(torch.randn(3, 4)))
    frozen = freeze(stock)
    if not is_first:
        frozen(torch.ones(2, 4))
    for name, call in ODD_CALLS.items():
        for _ in range(3):
            found = outcome(call, frozen)
            expected = outcome(call, stock)
            if isinstance(expected, type):
                assert found is expected, name
            else:
                torch.testing.assert_close(found, expected)
    for rows in (2, 1):
        assert assert_same(frozen, stock, torch.randn(rows, 4)) == ["linear + relu"]


def test_a_warm_layer_takes_a_nested_tensor():
    stock = encoder()
    mixed = copy.deepcopy(stock)
    mixed.layers[0] = freeze(stock.layers[0])
    x = torch.randn(2, 6, 32)
    padding = torch.arange(6) >= torch.tensor([[6], [3]])
    with torch.no_grad():
        for mask in (None, padding, None):
            torch.testing.assert_close(mixed(x, src_key_padding_mask=mask), stock(x, src_key_padding_mask=mask))


def test_a_nested_tensor_within_an_argument():
    frozen = freeze(Formula(lambda m, batch: m.layer(batch.x), layer=scaling(2)))
    frozen(SimpleNamespace(x=torch.ones(2, 2, 1)))
    nested = torch.nested.nested_tensor([torch.ones(1, 1), torch.ones(2, 1)])
    assert [part.tolist() for part in frozen(SimpleNamespace(x=nested)).unbind()] == [[[2]], [[2], [2]]]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(16, 16)
        self.lstm = nn.LSTM(16, 8)
        self.last = nn.Linear(8, 4)

    def forward(self, x):
        return self.last(self.lstm(self.first(x))[0])


def recurrent_sequence():
    return nn.Sequential(nn.Linear(16, 16), nn.LSTM(16, 8), Formula(lambda m, pair: pair[0]), nn.Linear(8, 4))


@pytest.mark.parametrize("make", [Recurrent, recurrent_sequence])
def test_the_layers_around_a_recurrent_one_are_taken(make):
    stock = make()
    frozen = freeze(stock)
    x = torch.randn(3, 2, 16)
    assert assert_same(frozen, stock, x) == ["linear", "linear"]
    assert assert_same(copy.deepcopy(frozen), stock, x) == ["linear", "linear"]
    assert "linear" in str(sparsenn.torch.profile(frozen, x))


def test_a_model_that_sets_itself_up_under_a_lock_is_captured_afterwards():
    lock = threading.Lock()

    def lazily(m, x):
        for layer in (m.first, m.second):
            if not m.is_ready:
                with lock:
                    m.is_ready = True
            x = layer(x).relu()
        return x

    stock = Formula(lazily, first=nn.Linear(16, 16), second=nn.Linear(16, 16), is_ready=False)
    assert assert_same(freeze(stock), stock, torch.randn(3, 16)) == ["linear + relu"] * 2


being_compiled = torch.compiler.is_compiling


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.layer(x) * (1 if torch.compiler.is_compiling() else 10),
        lambda m, x: m.layer(x) * (1 if torch.compiler.is_dynamo_compiling() else 10),
        lambda m, x: m.layer(x) * (1 if being_compiled() else 10),
        lambda m, x: m.layer(x) * (1 if torch.compiler.is_compiling() else 10) if x.sum() > 0 else x,
    ],
)
def test_code_that_asks_whether_it_is_compiled_takes_its_eager_branch(function):
    frozen = freeze(Formula(function, layer=scaling(2)))
    x = torch.ones(1, 1)
    assert [frozen(x).item() for _ in range(3)] == [20, 20, 20]
    assert steps_of(frozen, x) == ["linear"]


@pytest.mark.slow
def test_a_message_hook_of_pytorch_geometric_runs():
    layer = pytest.importorskip("torch_geometric.nn").GCNConv(1, 1)
    layer.lin.weight.data.fill_(1)
    layer.register_message_forward_hook(lambda layer, args, message: 10 * message)
    frozen = freeze(layer)
    loop = torch.zeros(2, 1, dtype=torch.int64)
    assert [frozen(torch.ones(1, 1), loop).item() for _ in range(2)] == [10, 10]


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.from_numpy(np.random.rand(2)),  # noqa: NPY002
        lambda: np.random.randint(100),  # noqa: NPY002
        lambda: random.random(),
        lambda: torch.rand(2),
    ],
)
def test_random_numbers_are_the_stock_models(draw):
    def three_calls(model):
        np.random.seed(0)  # noqa: NPY002
        random.seed(0)
        torch.manual_seed(0)
        return [model(torch.ones(2, 1)) for _ in range(3)]

    stock = Formula(lambda m, x: m.layer(x) + draw(), layer=scaling(2))
    torch.testing.assert_close(three_calls(freeze(stock)), three_calls(stock))


def doubling(layer, args, *rest):
    return 2 * rest[-1]


HOOKS = {
    "the same": lambda model: model[0].register_forward_hook(doubling),
    "a new lambda": lambda model: model[0].register_forward_hook(lambda layer, args, y: 2 * y),
    "before": lambda model: model[0].register_forward_pre_hook(lambda layer, args: 2 * args[0]),
    "with keywords": lambda model: model[0].register_forward_hook(doubling, with_kwargs=True),
    "always called": lambda model: model[0].register_forward_hook(doubling, always_call=True),
    "global": lambda model: nn.modules.module.register_module_forward_hook(
        lambda layer, args, y: 2 * y if isinstance(layer, nn.Linear) else y
    ),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_around_each_call_needs_no_new_capture(name):
    frozen = freeze(nn.Sequential(scaling(3)))
    x = torch.ones(2, 1)
    counts = []
    for _ in range(6):
        assert frozen(x).max() == 3
        with HOOKS[name](frozen):
            assert frozen(x).max() == 6
        counts.append(captures())
    assert counts[2] == counts[-1]


def test_a_hook_that_the_call_itself_adds_runs():
    def forward(m, x):
        y = m.inner(x)
        with m.inner[0].register_forward_hook(doubling):
            return y + m.inner(x)

    frozen = freeze(Formula(forward, inner=nn.Sequential(scaling(3))))
    assert [frozen(torch.ones(1, 1)).item() for _ in range(3)] == [9, 9, 9]


def warnings_of(make, x):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        frozen = make()
        for rows in (1, 2, 2):
            frozen(x[:rows])
    return [each for each in caught if "sparsenn" in str(each.message)]


@pytest.mark.parametrize(
    ("make", "dtype", "reason"),
    [
        (lambda: nn.Linear(4, 4).double(), torch.float64, "float"),
        (lambda: nn.LSTM(4, 4), torch.float32, "LSTM"),
        (lambda: torch.jit.script(nn.Linear(4, 4)), torch.float32, "TorchScript"),
    ],
)
def test_a_model_that_runs_none_of_our_kernels_warns_once(make, dtype, reason):
    (warning,) = warnings_of(lambda: freeze(make()), torch.ones(2, 4, dtype=dtype))
    assert reason in str(warning.message)
    assert warning.filename == __file__


def test_a_model_that_runs_a_kernel_doesnt_warn():
    assert warnings_of(lambda: freeze(Recurrent()), torch.ones(2, 16)) == []
