"""Products with a sparse tensor under `accelerate` and `freeze`, against PyTorch's."""

import copy

import pytest

import sparsenn
from support import traced

torch = pytest.importorskip("torch")
from torch.nn import functional  # noqa: E402

from sparsenn.torch import accelerate, freeze  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*[sS]parse")
ROWS, INPUTS, OUTPUTS = 12, 3000, 40
PRODUCTS = {
    "linear": lambda a, layer: functional.linear(a, layer.weight, bias=layer.bias),
    "a layer": lambda a, layer: layer(a),
    "sparse.mm": lambda a, layer: torch.sparse.mm(a, layer.weight.t()),
    "mm": lambda a, layer: torch.mm(a, layer.weight.t()),
    "spmm": lambda a, layer: torch.spmm(a, layer.weight.t()),
    "@": lambda a, layer: a @ layer.weight.t().contiguous(),
    "a sparse weight": lambda a, layer: functional.linear(layer.weight, a),
    "@ on the right": lambda a, layer: layer.weight.reshape(-1, ROWS) @ a,
}
every_product = pytest.mark.parametrize("name", PRODUCTS)
every_layout = pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=["coo", "csr"])


class Model(torch.nn.Module):
    def __init__(self, product, inputs=INPUTS):
        super().__init__()
        torch.manual_seed(0)
        self.product = product
        self.layer = torch.nn.Linear(inputs, OUTPUTS)

    def forward(self, a):
        return self.product(a, self.layer)


def bag_of_words(layout, columns=INPUTS):
    torch.manual_seed(1)
    return (torch.randn(ROWS, columns) * (torch.rand(ROWS, columns) < 0.02)).to_sparse(layout=layout)


def case(name, layout):
    return Model(PRODUCTS[name]), bag_of_words(layout, 30 if name == "@ on the right" else INPUTS)


def step(model, a, *, order=1):
    a = a.detach().requires_grad_(a.requires_grad)
    leaves = [*model.parameters(), *[a] * a.requires_grad]
    found = [y := model(a)]
    for remaining in reversed(range(order)):
        loss = sum(each.sin().sum() for each in found if each is not None)
        found = torch.autograd.grad(loss, leaves, create_graph=remaining > 0, allow_unused=True)
    return [y, *[gradient for gradient in found if gradient is not None]]


def assert_alike(ours, theirs):
    assert [each.layout for each in ours] == [each.layout for each in theirs]
    assert ours[0].stride() == theirs[0].stride()
    for mine, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine.to_dense(), other.to_dense(), rtol=1e-4, atol=1e-4)


def paths(model, a):
    with sparsenn.trace() as decisions:
        model(a)
    return [decision.path for decision in decisions if decision.op.endswith("linear")]


@every_product
@every_layout
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_values_and_gradients(name, layout, needs_gradient):
    stock, a = case(name, layout)
    ours = accelerate(copy.deepcopy(stock))
    assert_alike(step(ours, a.requires_grad_(needs_gradient)), step(stock, a))
    assert paths(ours, a) == ["sparse"]


@pytest.mark.parametrize("name", ["linear", "sparse.mm"])
def test_second_derivatives(name):
    stock, a = case(name, torch.sparse_coo)
    assert_alike(step(accelerate(copy.deepcopy(stock)), a, order=2), step(stock, a, order=2))


def test_a_vector_and_repeated_entries():
    stock = Model(lambda a, layer: a @ layer.weight.flatten())
    a = torch.sparse_coo_tensor([[1, 0, 1], [7, 9, 7]], [1.0, 2.0, 4.0], (2, INPUTS * OUTPUTS))
    ours = accelerate(copy.deepcopy(stock))
    assert_alike(step(ours, a), step(stock, a))
    assert paths(ours, a) == ["sparse"]


def test_an_unstored_entry_meets_no_weight():
    stock, a = case("linear", torch.sparse_csr)
    stock.layer.weight.data[:, 5] = torch.nan
    torch.testing.assert_close(accelerate(copy.deepcopy(stock))(a), stock(a), equal_nan=True)


@pytest.mark.parametrize(
    ("product", "inputs"),
    [
        (PRODUCTS["linear"], 8),
        (lambda a, layer: torch.sparse.mm(a, layer.weight.t(), "amax"), INPUTS),
        (lambda a, layer: (a @ a.t().to_sparse_csr()).to_dense(), INPUTS),
    ],
    ids=["small", "a maximum", "both sparse"],
)
def test_other_calls_stay_pytorchs(product, inputs):
    stock = Model(product, inputs)
    a = bag_of_words(torch.sparse_csr, inputs)
    ours = accelerate(copy.deepcopy(stock))
    torch.testing.assert_close(ours(a), stock(a))
    assert paths(ours, a) == ["torch"]


@every_product
@every_layout
def test_frozen(name, layout):
    stock, a = case(name, layout)
    frozen = freeze(stock)
    assert_alike([frozen(a)], [stock(a)])
    assert paths(frozen, a) == ["sparse"]


def test_a_frozen_model_takes_a_sparse_buffer():
    stock = Model(lambda x, layer: torch.sparse.mm(layer.adjacency, x))
    stock.layer.register_buffer("adjacency", bag_of_words(torch.sparse_coo))
    frozen = freeze(stock)
    x = torch.randn(INPUTS, 3)
    torch.testing.assert_close(frozen(x), stock(x))
    assert paths(frozen, x) == ["sparse"]


def test_a_frozen_layer_serves_dense_and_sparse_inputs_in_turn():
    stock, a = case("a layer", torch.sparse_csr)
    frozen = freeze(stock)
    for x in (a.to_dense(), a, a.to_dense(), a):
        torch.testing.assert_close(frozen(x), stock(x))
        assert "torch" not in paths(frozen, x)
    _, peak = traced(frozen, a)
    assert peak < stock.layer.weight.nbytes / 4  # it is neither unpacked nor transposed again


def test_a_wrong_shape_raises_pytorchs_error():
    with pytest.raises(RuntimeError):
        accelerate(Model(PRODUCTS["linear"]))(bag_of_words(torch.sparse_coo, INPUTS + 1))
