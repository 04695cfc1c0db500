"""Models and comparisons that the tests of frozen models share."""

import copy

import pytest

import sparsenn

torch = pytest.importorskip("torch")
nn = torch.nn


class Formula(nn.Module):
    """A model whose `forward` is `function(model, ...)`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def tensors(result):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def steps_of(frozen, *args, **kwargs):
    """Return the steps of ours that a call runs, such as "conv2d + relu"."""
    with sparsenn.trace() as decisions:
        frozen(*args, **kwargs)
    return [each.reason.removeprefix("frozen: ") for each in decisions if each.reason.startswith("frozen: ")]


def left_to_pytorch(frozen, *args, **kwargs):
    """Return the name and the reason of each call that stays PyTorch's."""
    with sparsenn.trace() as decisions:
        frozen(*args, **kwargs)
    return [(each.op, each.reason) for each in decisions if each.path == "torch"]


def _widened(x):
    return x.double() if x.is_floating_point() else x.clone()


def _layouts(results):
    return [(x.dtype, x.stride()) for x in results if x.numel()]


def assert_same(frozen, stock, *args, **kwargs):
    """Compare an untraced call with the stock one, in values, strides and the effect on inputs. Return its steps."""
    own_args, own_kwargs = copy.deepcopy((args, kwargs))
    stock_args, stock_kwargs = copy.deepcopy((args, kwargs))
    wide_args, wide_kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, _widened, (args, kwargs))
    found = tensors(frozen(*own_args, **own_kwargs))
    with torch.no_grad():
        expected = tensors(stock.eval()(*stock_args, **stock_kwargs))
        exact = tensors(copy.deepcopy(stock).double()(*wide_args, **wide_kwargs))
    torch.testing.assert_close(
        (found, own_args, own_kwargs),
        (exact, wide_args, wide_kwargs),
        rtol=1e-4,
        atol=2e-5,
        check_dtype=False,
        equal_nan=True,
    )
    assert _layouts(found) == _layouts(expected)
    return steps_of(frozen, *copy.deepcopy(args), **copy.deepcopy(kwargs))


def captures():
    """Return how many graphs Dynamo has captured in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def norm(channels):
    layer = nn.BatchNorm2d(channels)
    for vector in (layer.running_mean, layer.running_var, layer.weight, layer.bias):
        vector.data.uniform_(0.5, 1.5)
    return layer


def small_network():
    layers = nn.Conv2d(3, 16, 3), norm(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)
    return nn.Sequential(*layers)


def scaling(factor):
    """Return a linear layer that multiplies its one input by `factor`."""
    layer = nn.Linear(1, 1, bias=False)
    layer.weight.data.fill_(factor)
    return layer


def text_model(name, **settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
    own = {"T5Encoder": {"d_kv": 16, "d_ff": 64}, "DistilBert": {"hidden_dim": 64}, "GPT2": {}}
    own["ModernBert"] = {"intermediate_size": 64, "pad_token_id": 0, "local_attention": 8}
    kind = getattr(transformers, f"{name}Model")
    config = kind.config_class(**sizes | own.get(name, {"intermediate_size": 64}) | settings)
    return kind(config).eval()


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2, nn.LayerNorm(32)).eval()
