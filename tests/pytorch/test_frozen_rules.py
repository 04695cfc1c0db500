"""Each rule of the front end against PyTorch in float64. A family shares one capture, and leaves PyTorch no call."""

import pytest
from frozen_support import Formula, assert_same, left_to_pytorch

torch = pytest.importorskip("torch")
nn = torch.nn
F = nn.functional
freeze = pytest.importorskip("sparsenn.torch").freeze


def functions(m, y, index):
    positive = y.abs() + 0.5
    return [
        *[function(y) for function in (F.relu6, F.silu, F.hardsigmoid, F.hardswish, F.mish, F.softplus, F.elu, F.glu)],
        *[function(y) for function in (torch.tanh, torch.erf, torch.exp, torch.sigmoid, torch.square, F.hardtanh)],
        *[function(positive) for function in (torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal)],
        F.gelu(y, approximate="tanh"),
        F.leaky_relu(y, 0.2),
        F.prelu(y, m.conv.bias),
        y.clamp(-0.2, 0.3),
        y.clamp_max(0.1),
        y.clamp_min(0.1),
        (1 - y) / positive,
        torch.sub(y, y[:1], alpha=3),
        torch.addcmul(y, y, positive, value=0.5),
        torch.maximum(y, -y[:, :1]),
        y**3,
        torch.where((y > 0) & ~(y >= 1) | (y < -1), y, 2.0),
        y.masked_fill(y <= 0, -5),
    ]


def reductions(m, y, index):
    return [
        y.sum(1),
        y.mean((0, 3), keepdim=True),
        y.amax(-1),
        y.amin((1, 2)),
        y.var(1),
        y.std(1, correction=0),
        y.norm(dim=1),
        *[torch.cumsum(y, axis) for axis in (0, 1, 2, -1)],
        (y > 0).cumsum(1, dtype=y.dtype),
        F.softmax(y, 1),
        F.log_softmax(y, -1),
        F.group_norm(y, 2, m.conv.bias, m.conv.bias),
        F.instance_norm(y),
        y @ y.mT,
        torch.baddbmm(y[:, 0], y[:, 1], y[:, 2].mT @ y[:, 3], beta=0.5, alpha=2),
    ]


def rearrangements(m, y, index):
    first, second = y.chunk(2, 1)
    return [
        torch.cat([second, -first], 1),
        torch.cat([y, y[:, :, 1::2]], 2),
        torch.stack(y.unbind(1)[:3], -1),
        y.movedim(1, 3).narrow(1, 1, 2) + 1,
        y[:, -1, -3:] * 2,
        y.repeat(1, 2, 1, 3),
        y.roll((1, -2), (2, 3)),
        F.pad(y, (1, 2, 0, 1), value=3.0),
        y.index_select(2, index),
        y[:, index],
        y.gather(3, index.expand(*y.shape[:3], -1)),
        F.embedding(index, y[0, 0]),
    ]


def resizings(m, y, index):
    return [
        F.interpolate(y, scale_factor=2),
        F.interpolate(y, size=(7, 3)),
        F.interpolate(y, size=(4, 13), mode="nearest-exact"),
        F.interpolate(y, scale_factor=1.5, mode="bilinear"),
        F.interpolate(y, size=(3, 11), mode="bilinear", align_corners=True),
        F.interpolate(y.flatten(2), size=17, mode="linear"),
    ]


@pytest.mark.parametrize("family", [functions, reductions, rearrangements, resizings])
def test_a_family_of_rules(family):
    torch.manual_seed(0)
    stock = Formula(lambda m, x, index: family(m, m.conv(x), index), conv=nn.Conv2d(3, 8, 1))
    frozen = freeze(stock)
    index = torch.tensor([2, 0, 2, 4])
    for batch in (2, 3):
        assert_same(frozen, stock, torch.randn(batch, 3, 5, 6), index)
    assert left_to_pytorch(frozen, torch.randn(2, 3, 5, 6), index) == []


def test_an_index_out_of_range_raises():
    frozen = freeze(nn.Sequential(nn.Embedding(5, 16), nn.Linear(16, 4)))
    for index in (5, -1):
        with pytest.raises(IndexError):
            frozen(torch.tensor([[0, index]]))
    assert left_to_pytorch(frozen, torch.tensor([[0, 4]])) == []
