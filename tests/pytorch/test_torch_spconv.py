"""The stand-in for spconv, against spconv on one thread, and against dense convolution for the gradients."""

import copy
from collections import OrderedDict

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

import sparsenn.torch  # noqa: E402
import sparsenn.torch.spconv as ours  # noqa: E402


@pytest.fixture
def theirs():
    library, threads = pytest.importorskip("spconv.pytorch"), torch.get_num_threads()
    torch.set_num_threads(1)  # it has races on two
    yield library
    torch.set_num_threads(threads)


def cloud(library, axes=3, seed=0, dtype=torch.float32):
    generator, shape = torch.Generator().manual_seed(seed), [11, 8, 9][:axes]
    indices = (torch.rand(2, *shape, generator=generator) < 0.3).nonzero().int()
    indices = indices[torch.randperm(len(indices), generator=generator)]
    return library.SparseConvTensor(torch.randn(len(indices), 4, generator=generator, dtype=dtype), indices, shape, 2)


def network(library, axes=3):
    submanifold, strided, inverse = (
        getattr(library, f"{kind}{axes}d") for kind in ("SubMConv", "SparseConv", "SparseInverseConv")
    )

    class Residual(library.SparseModule):
        def __init__(self):
            super().__init__()
            self.main = library.SparseSequential(submanifold(8, 6, 3, indice_key="a"), nn.BatchNorm1d(6), nn.ReLU())
            self.shortcut = strided(8, 6, 1)

        def forward(self, x):
            y = self.main(x)
            return y.replace_feature(y.features + self.shortcut(x).features)

    layers = OrderedDict(first=submanifold(4, 8, 3, stride=2, padding=5, indice_key="a"), residual=Residual())
    layers |= {"down": strided(6, 7, 3, 2, 1, indice_key="b"), "wide": submanifold(7, 7, 5, dilation=2)}
    layers |= {"again": strided(7, 5, 2, 2, dilation=2, indice_key="c"), "up": inverse(5, 7, 2, "c")}
    layers |= {"top": inverse(7, 3, 3, indice_key="b"), "point": submanifold(3, 5, 1, indice_key="a")}
    return library.SparseSequential(layers, identity=library.Identity())


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_a_checkpoint_gives_spconvs_values(theirs, axes):
    original, model = network(theirs, axes), network(ours, axes)
    model.load_state_dict(original.state_dict())
    original.load_state_dict(model.state_dict())
    expected, found = cloud(theirs, axes), cloud(ours, axes)
    for stock, layer in zip(original, model, strict=True):
        expected, found = stock(expected), layer(found)
        assert found.spatial_shape == expected.spatial_shape
        torch.testing.assert_close(found.dense(), expected.dense())
    torch.testing.assert_close([found.features, found.indices], [expected.features, expected.indices])


def test_a_pointwise_layer_reads_its_weight_as_spconv_does():
    x = ours.SparseConvTensor(torch.tensor([[1.0, 10.0]]), torch.zeros(1, 2, dtype=torch.int32), [2], 1)
    for layer, expected in [
        (ours.SubMConv1d(2, 2, 1, stride=2, bias=False), [31, 42]),
        (ours.SparseConv1d(2, 2, 1, bias=False), [31, 42]),
        (ours.SparseConv1d(2, 2, 1, stride=2, bias=False), [21, 43]),
    ]:
        layer.load_state_dict({"weight": torch.tensor([[[1.0, 2.0]], [[3.0, 4.0]]])})
        assert layer(x).features.tolist() == [expected]


def test_gradients_are_the_dense_convolutions():
    x, layer = cloud(ours, dtype=torch.float64), ours.SparseConv3d(4, 5, 3, 2, 1).double()
    leaves, y = [x.features.requires_grad_(), layer.weight, layer.bias], layer(x)
    dense = functional.conv3d(x.dense(), layer.weight.movedim(-1, 1), layer.bias, 2, 1)
    expected, dy = dense.movedim(1, -1)[*y.indices.long().T], torch.randn_like(y.features)
    torch.testing.assert_close(y.features, expected)
    torch.testing.assert_close(*[torch.autograd.grad(each, leaves, dy) for each in (y.features, expected)])


def test_a_whole_networks_gradient():
    model, x = network(ours, 1).double(), cloud(ours, 1, dtype=torch.float64)
    assert torch.autograd.gradcheck(
        lambda features: model(x.replace_feature(features)).dense(), x.features.requires_grad_()
    )


def test_under_accelerate_and_freeze():
    model = network(ours).eval()
    frozen, accelerated = sparsenn.torch.freeze(model), sparsenn.torch.accelerate(copy.deepcopy(model))
    for seed in range(3):
        expected = model(cloud(ours, seed=seed)).features
        for other in (frozen, accelerated):
            with sparsenn.trace() as decisions:
                torch.testing.assert_close(other(cloud(ours, seed=seed)).features, expected)
            assert [each.op for each in decisions].count("sparse_conv") == 7
    assert "sparse_conv" in str(sparsenn.torch.profile(frozen, cloud(ours)))


def test_an_edit_of_the_indices_survives_a_keyed_layer():
    layer, x = ours.SubMConv1d(4, 4, 3, indice_key="a"), cloud(ours, 1)
    y = layer(ours.SparseConvTensor(x.features, x.indices.clone(), [20], 2))
    y.indices[:, 1] += 4
    assert torch.equal(layer(y).indices[:, 1], x.indices[:, 1] + 4)


@pytest.mark.parametrize("kind", ["SubMConv3d", "SparseConv3d"])
def test_a_layer_of_kernel_1_and_stride_1_multiplies_repeated_sites(theirs, kind):
    indices = torch.tensor([[0, 1, 2, 3], [0, 1, 2, 3], [0, 0, 0, 0]], dtype=torch.int32)
    features = torch.randn(3, 4)
    layer = getattr(ours, kind)(4, 5, 1)
    stock = getattr(theirs, kind)(4, 5, 1)
    stock.load_state_dict(layer.state_dict())
    output = layer(ours.SparseConvTensor(features, indices, [4, 4, 4], 1))
    expected = stock(theirs.SparseConvTensor(features, indices, [4, 4, 4], 1))
    torch.testing.assert_close(output.features, expected.features)
    assert torch.equal(output.indices, expected.indices)


def test_transforms_raise_clearly():
    layer, x = ours.SubMConv3d(4, 4, 3), cloud(ours)
    with pytest.raises(RuntimeError, match=r"under a torch\.func transform"):
        torch.func.grad(lambda features: layer(x.replace_feature(features)).features.sum())(x.features)


def test_no_sites():
    x = ours.SparseConvTensor(torch.ones(0, 4), torch.ones(0, 4, dtype=torch.int32), [11, 8, 9], 2)
    assert not ours.SparseSequential(ours.SubMConv3d(4, 2, 3), nn.BatchNorm1d(2), ours.ToDense())(x).any()


@pytest.mark.parametrize(
    "layer", [ours.SubMConv1d(1, 1, 3), ours.SparseConv1d(1, 1, 2), ours.SubMConv1d(1, 1, 1), ours.ToDense()]
)
@pytest.mark.parametrize(
    ("row", "message"), [([0, 0], "rows 0 and 1"), ([0, 4], "row 1 is"), ([1, 1], "batch_size=1, and row 1")]
)
def test_bad_indices_raise_even_after_a_good_call(layer, row, message):
    x = ours.SparseConvTensor(torch.ones(2, 1), torch.tensor([[0, 0], [0, 1]], dtype=torch.int32), [4], 1)
    layer(x)
    x.indices[1] = torch.tensor(row)
    if row == [0, 0] and getattr(layer, "conv1x1", False):  # which may repeat a site
        assert torch.equal(layer(x).indices, x.indices)
        return
    with pytest.raises(ValueError, match=message):
        layer(x)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (ours.SubMConv3d(4, 4, 5, indice_key="a"), r"is for kernel_size=\(3, 3, 3\)"),
        (ours.SparseConv3d(4, 4, 3, indice_key="a"), "is taken"),
        (ours.SparseInverseConv3d(4, 4, 3, indice_key="a"), "is taken"),
        (ours.SparseInverseConv3d(4, 4, 3, indice_key="b"), "names no earlier layer"),
        (
            ours.SparseSequential(ours.SparseConv3d(4, 4, 2, 2), ours.SubMConv3d(4, 4, 3, indice_key="a")),
            r"is for \d+ sites",
        ),
        (ours.SubMConv3d(3, 4, 3), "3 channels"),
    ],
)
def test_a_layer_that_does_not_fit(layer, message):
    with pytest.raises(ValueError, match=message):
        layer(ours.SubMConv3d(4, 4, 3, indice_key="a")(cloud(ours)))
