"""Frozen models whose linear layers multiply 16-bit integers."""

import copy
import pickle
import re

import pytest
from frozen_support import Formula, steps_of

import sparsenn
from support import DATA

torch = pytest.importorskip("torch")
nn = torch.nn
F = nn.functional
freeze = pytest.importorskip("sparsenn.torch").freeze
READS_INPUT = "in float32, since it reads the model's own input"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def perceptron():
    return nn.Sequential(nn.Linear(24, 64), nn.ReLU(), nn.Linear(64, 40))


def relative_error(found, stock, x):
    with torch.no_grad():
        exact = copy.deepcopy(stock).double()(x.double() if x.is_floating_point() else x)
    return (found - exact).norm() / exact.norm()


def test_features_of_any_scale_and_rows_of_any_batch():
    stock = perceptron()
    scales = torch.logspace(-4, 4, 24)
    stock[0].weight.data /= scales
    x = torch.randn(30, 24) * scales
    frozen = freeze(stock, precision="int16")
    found = frozen(x)
    assert 1e-5 < relative_error(found, stock, x) < 2e-4
    assert steps_of(frozen, x) == [f"linear + relu, {READS_INPUT}", "linear, in int16"]
    assert relative_error(frozen(x[:2]), stock, x[:2]) < 2e-4

    x[3, 0] = torch.nan
    spoilt = frozen(x)
    assert not spoilt[3].isfinite().any()
    assert torch.equal(spoilt[4:], found[4:])


def test_the_input_is_followed_through_pytorchs_own_calls():
    def both(m, x):
        return m.first(x.cumprod(1)) + m.last(m.middle(x).cumprod(1))

    stock = Formula(both, first=nn.Linear(16, 16), middle=nn.Linear(16, 16), last=nn.Linear(16, 16))
    steps = steps_of(freeze(stock, precision="int16"), torch.randn(3, 16))
    assert sorted(step.partition(", ")[2] for step in steps if "linear" in step) == [READS_INPUT] * 2 + ["in int16"]


def test_the_input_is_followed_through_a_write():
    def padded(m, x):
        wide = torch.zeros(3, 16)
        wide[:, :12] = x
        return m.layer(wide)

    frozen = freeze(Formula(padded, layer=nn.Linear(16, 16)), precision="int16")
    for x in (torch.randn(3, 12), nn.Parameter(torch.randn(3, 12), requires_grad=False)):
        assert steps_of(frozen, x) == [f"linear, {READS_INPUT}"]


@pytest.mark.parametrize("is_a_module", [True, False])
def test_a_tied_table_stays_float32(is_a_module):
    def look_up_and_score(m, ids):
        rows = m.table(ids) if is_a_module else F.embedding(ids, m.head.weight)
        return rows, m.head(rows)

    stock = Formula(look_up_and_score, head=nn.Linear(32, 20), table=nn.Embedding(20, 32))
    if is_a_module:
        stock.head.weight = stock.table.weight
    frozen = freeze(stock, precision="int16")
    ids = torch.randint(20, (2, 5))
    for _ in range(2):
        assert torch.equal(frozen(ids)[0], stock.head.weight[ids])
    assert steps_of(frozen, ids) == ["linear, in int16"]


def test_copies_keep_the_precision_and_the_rounded_values():
    stock = perceptron()
    frozen = freeze(stock, precision="int16")
    x = torch.randn(5, 24)
    expected = frozen(x)
    assert torch.equal(frozen[0].weight, stock[0].weight)
    assert 0 < (frozen[2].weight - stock[2].weight).abs().max() < 1e-4
    twin = pickle.loads(pickle.dumps(copy.deepcopy(frozen)))
    assert torch.equal(twin[2].weight, frozen[2].weight)
    assert torch.equal(twin(x), expected)


def test_a_stored_model_loads():
    stored = torch.load(DATA / "frozen-int16-model.pt", weights_only=False)
    torch.testing.assert_close(stored["model"](stored["x"]), stored["y"], rtol=0, atol=1e-4)
    assert "linear, in int16" in steps_of(stored["model"], stored["x"])


def test_the_profile_gives_the_error():
    report = str(sparsenn.torch.profile(freeze(perceptron(), precision="int16"), torch.randn(5, 24)))
    error = re.search(r"relative error on this input is ([\d.]+)%", report)
    assert 0 < float(error[1]) < 0.02
    assert "reads the model's own input" in report


def test_an_unknown_precision_lists_the_choices():
    with pytest.raises(ValueError, match="'float32' or 'int16', got 'int8'"):
        freeze(perceptron(), precision="int8")
