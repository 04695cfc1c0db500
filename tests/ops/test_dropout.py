"""The mask: frozen, independent, and right at any position."""

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from reference import elementwise as reference
from sparsenn._ops.seeds import advanced_seed
from support import run

pytestmark = pytest.mark.kernels
N = 2**20


def mask(p=0.5, size=N, **options):
    return sparsenn.dropout(np.ones(size, np.float32), p, **options) != 0


@pytest.mark.parametrize(
    ("p", "seed", "offset", "bits"),
    [
        (0.5, 0, 0, "2a2d70ff3acf21e0"),
        (0.2, 12345, 2**32 - 5, "bfdff7b3df9fd9bc"),
        (0.75, 2**64 - 1, 2**64 - 1, "020000809a204c02"),
    ],
)
def test_the_mask_never_changes(p, seed, offset, bits, path, dtype):
    y = run(sparsenn.dropout, np.ones(64, dtype), p, seed=seed, offset=offset, path=path)
    assert np.packbits(y != 0).tobytes().hex() == bits


@pytest.mark.parametrize("p", [0.001, 0.2, 0.5, 0.999])
def test_p_is_honoured(p):
    assert abs(np.mean(mask(p, seed=3)) - (1 - p)) < 4 * np.sqrt(p * (1 - p) / N)


@pytest.mark.parametrize("other", [{"seed": 1}, {"seed": 2**32}, {"seed": 2**64 - 1}, {"seed": 0, "offset": 2**32}])
def test_other_seeds_and_far_positions_are_independent_at_every_lag(other):
    first, second = (np.fft.rfft(2.0 * mask(**options) - 1) for options in ({"seed": 0}, other))
    assert np.abs(np.fft.irfft(first * second.conj())).max() < 6 * np.sqrt(N)


def test_draws_are_uncorrelated_at_every_distance():
    centred = (mask(0.1, 8 * N, seed=0) - 0.9) / 0.3
    assert np.abs(np.fft.irfft(np.abs(np.fft.rfft(centred)) ** 2)[1 : 4 * N]).max() < 6.2 * np.sqrt(8 * N)


def test_a_missing_seed_is_fresh():
    assert 0.49 < np.mean(mask() == mask()) < 0.51


def test_backward_needs_the_seed_only_if_dropout_is_on():
    with pytest.raises(ValueError, match="seed is None"):
        sparsenn.dropout_backward([1.0])
    assert sparsenn.dropout_backward([1.0], training=False) == sparsenn.dropout_backward([1.0], 0.0) == 1


@pytest.mark.parametrize("before", [1, 7, 16, 100])
def test_runs_that_cross_a_change_of_key(before, path, dtype):
    seed = advanced_seed(2**64 - 0x9E3779B97F4A7C15, 2**32 - before)  # the first seed starts at counter 0
    y = run(sparsenn.dropout, np.ones(200, dtype), seed=seed, path=path)
    np.testing.assert_array_equal(y != 0, reference.keep_mask(np.arange(200), 0.5, seed))


@pytest.mark.parametrize("shape", [(100_000, 100_000), (3, 2**62), (9, 2**62)])
def test_positions_past_2_to_the_32(shape, rng):
    rows, columns = rng.integers(shape[0], size=500), rng.integers(shape[1], size=500)
    y = run(
        sparsenn.dropout,
        sp.csr_array((np.ones(500), (rows, columns)), shape=shape),
        seed=5,
        offset=2**64 - 9,
        path="auto",
    )
    positions = rows.astype(np.uint64) * np.uint64(shape[1]) + columns.astype(np.uint64)
    kept = reference.keep_mask(positions, 0.5, 5, 2**64 - 9)
    assert set(zip(*y.tocoo().coords, strict=True)) == set(zip(rows[kept], columns[kept], strict=True))
