"""Whole architectures: their layers hold no call of PyTorch's, skip padding, and may have 16-bit weights."""

import copy

import pytest
from frozen_support import Formula, left_to_pytorch, small_network, steps_of, text_model

import sparsenn

torch = pytest.importorskip("torch")
nn = torch.nn
F = nn.functional
freeze = pytest.importorskip("sparsenn.torch").freeze
MASK = torch.stack([torch.arange(24) < 20, torch.arange(24) % 3 == 1])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def skipped_padding(frozen, *args, **kwargs):
    with sparsenn.trace() as decisions:
        frozen(*args, **kwargs)
    return [each.path for each in decisions if each.op == "skip_padding"] == ["sparse"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Llama", "ModernBert", "CLIPText"])
def test_more_layers_add_no_call_of_pytorchs(name):
    inputs = {"input_ids": torch.randint(3, 50, (2, 24)), "attention_mask": MASK.long()}
    left = []
    for depth in (2, 4):
        stock = text_model(name, num_hidden_layers=depth)
        frozen = freeze(stock)
        torch.testing.assert_close(frozen(**inputs)[0][MASK], stock(**inputs)[0][MASK], rtol=1e-4, atol=2e-5)
        left.append(left_to_pytorch(frozen, **inputs))
    assert left[0] == left[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Llama", "ModernBert"])
def test_padding_is_skipped_with_rotary_positions(name):
    inputs = {"input_ids": torch.randint(3, 50, (2, 24)), "attention_mask": MASK.long()}
    stock = text_model(name)
    frozen = freeze(stock, skip_padding=True)
    torch.testing.assert_close(frozen(**inputs)[0][MASK], stock(**inputs)[0][MASK], rtol=1e-4, atol=2e-5)
    assert skipped_padding(frozen, **inputs)


def test_padding_is_skipped_through_a_function_that_has_no_step():
    def attend(m, x, mask):
        heads = torch.atan(m.a(x)).unflatten(-1, (2, 8)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads, mask[:, None, None])
        return m.b(torch.sin(attended.transpose(1, 2).flatten(2)))

    stock = Formula(attend, a=nn.Linear(16, 16), b=nn.Linear(16, 16))
    frozen = freeze(stock, skip_padding=True)
    x = torch.randn(2, 24, 16)
    torch.testing.assert_close(frozen(x, MASK)[MASK], stock(x, MASK)[MASK], rtol=1e-4, atol=2e-5)
    assert skipped_padding(frozen, x, MASK)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_is_computed_in_float32(dtype):
    stock = small_network().eval().to(dtype)
    frozen = freeze(stock)
    x = torch.randn(2, 3, 8, 8).to(dtype)
    exact = copy.deepcopy(stock).double()(x.double())
    found = frozen(x)
    assert found.dtype == dtype
    torch.testing.assert_close(found.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-5)  # one rounding
    assert "conv2d + batch_norm + relu" in steps_of(frozen, x)
    torch.testing.assert_close(frozen.state_dict(), stock.state_dict(), rtol=0, atol=0)

    frozen[5].bias.data.add_(1)
    torch.testing.assert_close(frozen(x).double(), exact + 1, rtol=0, atol=0.02)


@pytest.mark.slow
def test_a_bfloat16_transformer_skips_padding():
    inputs = {"input_ids": torch.randint(3, 50, (2, 24)), "attention_mask": MASK.long()}
    stock = text_model("Bert").bfloat16()
    frozen = freeze(stock, skip_padding=True)
    exact = copy.deepcopy(stock).double()(**inputs)[0][MASK]
    found = frozen(**inputs)[0][MASK]
    assert found.dtype == torch.bfloat16
    torch.testing.assert_close(found.double(), exact, rtol=2**-7, atol=1e-4)
    assert skipped_padding(frozen, **inputs)


def test_a_rounding_that_a_float32_model_asks_for_is_kept():
    stock = Formula(lambda m, x, half: m.a(x.relu().bfloat16().float() + half), a=nn.Linear(16, 16))
    x = torch.randn(3, 16)
    torch.testing.assert_close(freeze(stock)(x, x.bfloat16()), stock(x, x.bfloat16()), rtol=1e-5, atol=1e-6)
