"""The graph ops on tensors."""

import numpy as np
import pytest

import sparsenn
from reference import graphs as reference
from support import assert_close, parts, python

torch = pytest.importorskip("torch")
import sparsenn.torch as F  # noqa: E402

EDGE_INDEX = np.random.default_rng(0).integers(0, [[5], [4]], (2, 12))
EDGES = F.edge_map(torch.from_numpy(EDGE_INDEX), (5, 6))
CASES = {
    **{reduce: ("aggregate", [(5, 2, 3), (12, 2)], {"reduce": reduce}) for reduce in ("sum", "mean", "max", "min")},
    "unweighted": ("aggregate", [(5, 3)], {}),
    "dot": ("edge_scores", [(5, 2, 3), (6, 2, 3)], {}),
    "add": ("edge_scores", [(5, 2), (6, 2)], {"combine": "add"}),
    "softmax": ("edge_softmax", [(12, 2)], {}),
}
every_case = pytest.mark.parametrize(("name", "shapes", "options"), CASES.values(), ids=CASES)


def inputs_of(shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@every_case
def test_values_and_gradients(name, shapes, options):
    inputs = inputs_of(shapes)
    arrays = [tensor.detach().double().numpy() for tensor in inputs]
    with sparsenn.trace() as decisions:
        y = getattr(F, name)(*inputs, edges=EDGES, **options)
        gradients = torch.autograd.grad(y, inputs, dy := torch.randn_like(y))
    assert [decision.op for decision in decisions] == [name, f"{name}_backward"]
    assert_close(y.detach(), getattr(reference, name)(*arrays, edges=EDGES, **options))
    expected = getattr(reference, f"{name}_backward")(dy.double().numpy(), *arrays, edges=EDGES, **options)
    for gradient, wanted in zip(gradients, parts(expected), strict=True):
        assert_close(gradient, wanted)


@every_case
def test_second_derivatives_and_transforms(name, shapes, options):
    def function(*inputs):
        return getattr(F, name)(*inputs, edges=EDGES, **options)

    inputs = inputs_of(shapes, torch.float64)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    y, backward = torch.func.vjp(function, *inputs)
    torch.testing.assert_close(y, function(*inputs))
    torch.testing.assert_close(backward(y), torch.autograd.grad(function(*inputs), inputs, y))
    torch.testing.assert_close(backward(y), torch.autograd.grad(function(*inputs), inputs, y, create_graph=True))


def test_one_tensor_at_both_ends_is_differentiated_once():
    edges = F.edge_map(torch.tensor([[0, 1], [1, 1]]))
    x = torch.tensor([[2.0], [3.0]], requires_grad=True)
    for create_graph in (False, True):
        (dx,) = torch.autograd.grad(F.edge_scores(x, x, edges=edges).sum(), x, create_graph=create_graph)
        assert dx.tolist() == [[3], [8]]


def test_a_sum_saves_no_features():
    x = torch.ones(5, 3, requires_grad=True)
    hidden = 2 * x
    y = F.aggregate(hidden, edges=EDGES)
    hidden.zero_()
    y.relu_().sum().backward()
    assert x.grad[:, 0].tolist() == (2 * np.bincount(EDGE_INDEX[0], minlength=5)).tolist()


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_matrices_and_features(layout):
    matrix, x = (torch.randn(shape).relu() for shape in [(4, 5), (5, 3)])
    edges = F.edge_map(matrix.to_sparse(layout=layout))
    torch.testing.assert_close(F.aggregate(x.to_sparse(layout=layout), edges=edges), matrix @ x)
    with pytest.raises(ValueError, match="which a map would lose"):
        F.edge_map(matrix.to_sparse(layout=layout).requires_grad_())


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize(
    ("shape", "function"),
    [
        ((5, 3), lambda x: F.aggregate(x, edges=EDGES)),
        ((5, 3), lambda x: F.aggregate(x, edges=EDGES, reduce="max")),
        ((12, 2), lambda weight: F.aggregate(torch.ones(5, 2, 3), weight, edges=EDGES)),
        ((5, 3), lambda source: F.edge_scores(source, torch.ones(6, 3), edges=EDGES)),
        ((12, 2), lambda scores: F.edge_softmax(scores, edges=EDGES)),
    ],
    ids=["sum", "max", "weight", "dot", "softmax"],
)
def test_a_sparse_operand_gets_the_same_gradient_with_a_graph(shape, function, layout):
    torch.manual_seed(0)
    operand = torch.randn(shape).relu().to_sparse(layout=layout).requires_grad_()
    (plain,), (with_graph,) = (
        torch.autograd.grad(function(operand).sin().sum(), operand, create_graph=create_graph)
        for create_graph in (False, True)
    )
    assert plain.layout == with_graph.layout == layout
    assert with_graph.requires_grad
    torch.testing.assert_close(with_graph.to_dense(), plain.to_dense())


def test_bad_arguments_raise_under_transforms_too():
    with pytest.raises(TypeError, match="x must be a tensor"):
        F.aggregate(np.ones((5, 3)), edges=EDGES)
    with pytest.raises(ValueError, match="a row for each of the map's 5 sources"):
        torch.func.vmap(lambda x: F.aggregate(x, edges=EDGES))(torch.ones(2, 9, 3))


def test_under_torch_compile():
    (x,) = inputs_of([(5, 3)])

    def function(x):
        return F.aggregate(x.sin(), edges=F.edge_map(torch.from_numpy(EDGE_INDEX), 5)).cos()

    torch.testing.assert_close(torch.compile(function, backend="eager")(x), function(x))


@pytest.mark.slow
def test_pytorch_geometric_is_never_imported():
    code = """
        import sys, torch, sparsenn.torch
        sparsenn.torch.accelerate(torch.nn.Linear(2, 2))(torch.ones(2))
        sparsenn.torch.freeze(torch.nn.Linear(2, 2))
        print("torch_geometric" in sys.modules)
    """
    assert python(code) == "False"


@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_at_values_that_arent_finite(create_graph):
    edges = sparsenn.torch.edge_map(torch.tensor([[0, 1, 2], [0, 0, 1]]))
    x = torch.tensor([torch.nan, 1, -torch.inf], requires_grad=True)
    y = sparsenn.torch.aggregate(x, edges=edges, reduce="max")
    assert torch.autograd.grad(y, x, torch.ones(3), create_graph=create_graph)[0].tolist() == [1, 0, 1]

    scores = torch.tensor([0, -torch.inf, 0], requires_grad=True)
    y = sparsenn.torch.edge_softmax(scores, edges=edges)
    dy = torch.tensor([1, torch.inf, 1])
    assert torch.autograd.grad(y, scores, dy, create_graph=create_graph)[0].tolist() == [0, 0, 0]


def test_integer_features_become_floats_under_a_transform():
    edges = sparsenn.torch.edge_map(torch.tensor([[0, 0.5], [0.25, 0]]).to_sparse())
    y = torch.vmap(lambda x: sparsenn.torch.aggregate(x, edges=edges))(torch.tensor([[4, 8]]))
    assert y.tolist() == [[4, 1]]


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_weight_that_no_gradient_reads_may_be_overwritten(create_graph):
    leaf = torch.ones(2, requires_grad=True)
    weight = 1 * leaf
    y = sparsenn.torch.aggregate(torch.tensor([3.0, 5.0]), weight, edges=sparsenn.edge_map([[0, 1], [1, 1]]))
    weight.zero_()
    assert torch.autograd.grad(y.sum(), leaf, create_graph=create_graph)[0].tolist() == [3, 5]
