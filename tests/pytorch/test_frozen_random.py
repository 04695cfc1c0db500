"""Seeded random modules, frozen and untraced, against the stock ones in float64."""

import random

import pytest
from frozen_support import assert_same, norm

torch = pytest.importorskip("torch")
nn = torch.nn
F = nn.functional
freeze = pytest.importorskip("sparsenn.torch").freeze
WIDTH = 16


def written_through_a_view(x, other):
    y = x.clone()
    y[..., ::2].mul_(0.5)
    return y


def in_a_loop_that_branches(x, other):
    for _ in range(2):
        x = x.relu() if x.isfinite().all() else other
    return x


# Each takes two values of shape (batch, tokens, WIDTH), and gives another.
CALLS = [
    lambda x, other: x + other,
    lambda x, other: x * other.sigmoid(),
    lambda x, other: x.clone().add_(other).relu_(),
    lambda x, other: torch.cat([x[..., :4], other[..., 4:]], -1),
    lambda x, other: x - other.mean(1, keepdim=True),
    lambda x, other: x + other[:, :1],
    lambda x, other: x.flip(1) / x.shape[1] ** 0.5,
    lambda x, other: x.transpose(0, 1).contiguous().transpose(0, 1),
    lambda x, other: torch.softmax(x @ other.mT / 4, -1) @ other,
    lambda x, other: F.scaled_dot_product_attention(x[:, None], other[:, None], x[:, None], is_causal=True)[:, 0],
    lambda x, other: x if other.isfinite().all() else -x,
    written_through_a_view,
    in_a_loop_that_branches,
]


class OverTokens(nn.Sequential):
    """Runs image layers along the tokens."""

    def forward(self, x):
        return super().forward(x.mT[..., None])[..., 0].mT


def pruned():
    layer = nn.Linear(WIDTH, WIDTH)
    layer.weight.data *= torch.rand(WIDTH, WIDTH) < 0.15
    return layer


def hooked():
    layer = nn.Linear(WIDTH, WIDTH)
    layer.register_forward_hook(lambda layer, args, y: y + args[0])
    return layer


LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.Sequential(nn.Linear(WIDTH, 40, bias=False), nn.GELU(), nn.Dropout(), nn.Linear(40, WIDTH)),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.RMSNorm(WIDTH, eps=1e-5),
    lambda: nn.SiLU(),
    lambda: OverTokens(nn.Conv2d(WIDTH, WIDTH, 3, padding=1), norm(WIDTH), nn.ReLU(inplace=True)),
    lambda: OverTokens(nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH), nn.MaxPool2d(3, 1, 1)),
    lambda: nn.TransformerEncoderLayer(WIDTH, 2, 24, batch_first=True),
    pruned,
    hooked,
]


class RandomModule(nn.Module):
    """Each step reads earlier values at random, so that some are shared and some layers are used twice."""

    def __init__(self, rng):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList([rng.choice(LAYERS)() for _ in range(3)])
        self.steps = []
        for count in range(1, 7):
            step = rng.randrange(3) if rng.random() < 0.55 else rng.choice(CALLS)
            self.steps.append((step, rng.randrange(max(count - 2, 0), count), rng.randrange(count)))
        self.second_result = rng.randrange(6)

    def forward(self, x):
        values = [self.first(x)]
        for step, first, second in self.steps:
            if isinstance(step, int):
                values.append(self.layers[step](values[first]))
            else:
                values.append(step(values[first], values[second]))
        return values[-1], values[self.second_result]


@pytest.mark.parametrize("seed", [0, 1, *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12)]])
def test_a_random_module(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    stock = RandomModule(rng)
    frozen = freeze(stock)
    for batch in (rng.choice([1, 2]), 3):
        x = torch.randn(batch, rng.randint(2, 20), WIDTH)
        x *= torch.rand(x.shape) < rng.choice([0.1, 1])
        assert assert_same(frozen, stock, x)
