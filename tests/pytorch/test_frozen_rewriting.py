"""Graphs whose sizes, writes or strides a rewrite could get wrong."""

import pytest
from frozen_support import Formula, assert_same, captures, norm, scaling

import sparsenn

torch = pytest.importorskip("torch")
nn = torch.nn
F = nn.functional
freeze = pytest.importorskip("sparsenn.torch").freeze


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_a_size_is_computed_as_the_model_computes_it():
    def keep_a_fifth(m, x):
        n = x.shape[1]
        return m.b(m.a(x)[:, : int(n - n * 0.8)])

    stock = Formula(keep_a_fifth, a=nn.Linear(16, 16), b=nn.Linear(16, 16))
    frozen = freeze(stock)
    for length in (33, 34, 10):
        assert "linear" in assert_same(frozen, stock, torch.randn(2, length, 16))
    assert frozen(torch.randn(2, 10, 16)).shape[1] == 2


def test_a_slice_of_a_parameter_may_be_all_of_it():
    stock = Formula(lambda m, x: m.a(x) + m.p[:, : x.shape[1]], a=nn.Linear(16, 16))
    stock.p = nn.Parameter(torch.randn(1, 12, 16))
    frozen = freeze(stock)
    for length in (5, 7, 12):
        assert assert_same(frozen, stock, torch.randn(2, length, 16))


def test_a_result_never_overwrites_its_own_bias():
    def chain(m, x):
        y = m.a(x)
        return m.a(F.linear(x, m.a.weight, y[0]) + y)

    layer = nn.Linear(16, 16, bias=False)
    nn.init.eye_(layer.weight)
    assert freeze(Formula(chain, a=layer))(torch.ones(40, 16)).unique().tolist() == [3]


@pytest.mark.filterwarnings("ignore:this frozen model runs none")
def test_a_write_through_a_view_of_a_result_with_odd_strides():
    def written(m, x):
        y = m.conv(m.bn(x[..., ::2]))
        y.flatten(1).relu_()
        return y

    stock = Formula(written, bn=norm(8), conv=nn.Conv2d(8, 8, 3))
    frozen = freeze(stock)
    x = torch.randn(2, 8, 9, 11)
    for images in (x.contiguous(memory_format=torch.channels_last), x):
        assert_same(frozen, stock, images)


@pytest.mark.parametrize("rows_of", [lambda w: w.data, lambda w: w.detach(), lambda w: w.view(-1, 1)])
def test_a_write_to_a_weight_within_the_call_is_refused(rows_of):
    def written(m, x):
        rows_of(m.layer.weight)[0] = x[0]
        return m.layer(x)

    with pytest.raises(ValueError, match="can't be written to"):
        freeze(Formula(written, layer=scaling(2)))(torch.tensor([[3.0]]))


def test_skipping_padding_with_attention_over_every_second_key():
    def attend(m, x, mask):
        heads = m.a(x)[:, None]
        keys = heads[:, :, ::2]
        return F.scaled_dot_product_attention(heads, keys, keys, mask[:, None, None, ::2])

    stock = Formula(attend, a=nn.Linear(16, 16))
    mask = torch.arange(24) < torch.tensor([[20], [5]])
    assert assert_same(freeze(stock, skip_padding=True), stock, torch.randn(2, 24, 16), mask)


def test_a_pruned_layer_stays_sparse_beside_a_full_one():
    stock = Formula(lambda m, x: (m.pruned(x), m.full(x)), pruned=nn.Linear(64, 64), full=nn.Linear(64, 64))
    stock.pruned.weight.data *= torch.rand(64, 64) < 0.05
    frozen = freeze(stock)
    x = torch.randn(5, 64)
    assert_same(frozen, stock, x)
    with sparsenn.trace() as decisions:
        frozen(x)
    assert [each.path for each in decisions] == ["sparse", "dense"]


def test_translating_fixes_no_size():
    def attend(m, x):
        query, key, value = m.a(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        weights = torch.softmax(query @ key.mT, -1)
        y = (weights @ value).transpose(1, 2).flatten(2).relu_()
        return F.interpolate(torch.cat([y, x], 1).mT, scale_factor=2)

    stock = Formula(attend, a=nn.Linear(16, 48))
    frozen = freeze(stock)
    frozen(torch.randn(2, 5, 16))
    before = captures()
    for batch, length in [(3, 9), (17, 2), (4, 4)]:
        assert assert_same(frozen, stock, torch.randn(batch, length, 16))
    assert captures() == before


def test_new_data_at_the_same_address_takes_effect():
    stock = nn.Sequential(nn.Embedding(16, 16), nn.Linear(16, 4))
    frozen = freeze(stock)
    ids = torch.arange(16)
    assert_same(frozen, stock, ids)
    for model in (frozen, stock):
        model[0].weight.data = model[0].weight.data.t()
    assert "embedding" in assert_same(frozen, stock, ids)


def scaled_by_its_old_maximum(m, x):
    weight = m.a.weight.clone()
    top = weight.abs().amax(1)
    weight.sign_()
    return m.a(F.linear(x, weight) * top)


def summed_before_a_write(m, x):
    weight = m.a.weight.clone()
    total = weight.sum(0)
    weight.relu_()
    return m.a(x), weight, total


def orthogonalised(m, x):
    weight = m.a.weight
    for _ in range(15):
        weight = 1.5 * weight - 0.5 * (weight @ weight.t() @ weight)
    return F.linear(x, weight / 2)


@pytest.mark.parametrize("function", [scaled_by_its_old_maximum, summed_before_a_write, orthogonalised])
def test_values_that_follow_from_weights_alone(function):
    stock = Formula(function, a=nn.Linear(8, 8))
    assert "linear" in assert_same(freeze(stock), stock, torch.randn(3, 8))


def test_a_product_of_weights_stays_out_of_a_later_autocast():
    def squared(m, x):
        square = m.a.weight @ m.a.weight
        with torch.autocast("cpu"):
            y = square.cumprod(0)
        return m.a(x) @ y

    stock = Formula(squared, a=nn.Linear(8, 8))
    x = torch.randn(3, 8)
    torch.testing.assert_close(freeze(stock)(x), stock(x))


def test_a_view_of_a_weight_that_leaves_a_graph_refuses_writes():
    frozen = freeze(Formula(lambda m, x: (m.a(x), m.a.weight[0]), a=nn.Linear(8, 8)))
    _, row = frozen(torch.randn(3, 8))
    assert torch.equal(row, frozen.a.weight[0])
    with pytest.raises(ValueError, match="can't be written to"):
        row.zero_()


def test_padding_that_turns_into_cropping():
    stock = Formula(lambda m, x: F.pad(m.a(x), (0, 0, 0, 16 - x.shape[1])), a=nn.Linear(8, 8))
    frozen = freeze(stock)
    assert "pad" in assert_same(frozen, stock, torch.randn(2, 10, 8))
    assert_same(frozen, stock, torch.randn(2, 20, 8))
    assert "pad" in assert_same(frozen, stock, torch.randn(2, 11, 8))


def test_sizes_that_were_equal_by_accident():
    stock = Formula(lambda m, x, index: m.a(x).gather(2, index), a=nn.Linear(8, 8))
    frozen = freeze(stock)
    for length, picked in [(5, 5), (6, 4)]:
        assert_same(frozen, stock, torch.randn(2, length, 8), torch.randint(8, (2, picked, 3)))


@pytest.mark.parametrize("causal_fill", [torch.finfo(torch.float32).min, -torch.inf])
def test_a_mask_that_replaces_another_for_queries_with_no_key(causal_fill):
    def attend(m, x, future, is_padding):
        y = m.a(x)
        scores = (y @ y.mT).masked_fill(future, causal_fill)
        return scores.masked_fill(is_padding[:, None], torch.finfo(torch.float32).min).softmax(-1) @ y

    stock = Formula(attend, a=nn.Linear(8, 8))
    future = torch.ones(6, 6, dtype=torch.bool).triu(1)
    is_padding = torch.arange(6) < torch.tensor([[0], [3]])
    assert "attention" in assert_same(freeze(stock), stock, torch.randn(2, 6, 8), future, is_padding)


@pytest.mark.parametrize(
    ("function", "dtype", "message"),
    [
        (lambda m, x: m.a(x).masked_fill(x > 0, -1e9), torch.float16, "overflow"),
        (lambda m, x: (y := m.a(x))[1:].add_(y[:-1]), torch.float32, "single memory location"),
    ],
)
def test_pytorchs_errors_are_kept(function, dtype, message):
    with pytest.raises(RuntimeError, match=message):
        freeze(Formula(function, a=nn.Linear(8, 8)).to(dtype))(torch.ones(3, 8, dtype=dtype))
