import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import sparsenn
from sparsenn._ops.drivers import along, blocks
from sparsenn._ops.pool import dense as dense_pool
from sparsenn._ops.pool import sparse as sparse_pool
from sparsenn._runtime import settings as runtime_settings
from sparsenn._runtime import threads
from sparsenn._storage import convert
from support import PATHS

# Seeded, and with no deadline because a first call compiles. SPARSENN_TEST_EXAMPLES makes a longer search.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("SPARSENN_TEST_EXAMPLES", "40")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


@pytest.fixture(params=[np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
def dtype(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def tiny_pieces(monkeypatch):
    """Makes small inputs cross many block and thread boundaries, and stream their results as large ones do."""
    sparsenn.set_num_threads(3)
    monkeypatch.setattr(threads, "_TASK_THREAD_SECONDS", 1e-10)
    monkeypatch.setattr(threads, "_GOOD_PIECE_SECONDS", 1e-10)
    monkeypatch.setattr(threads, "_KERNEL_THREAD_SECONDS", 1e-10)
    monkeypatch.setattr(threads, "_REPLAYED_THREAD_SECONDS", 1e-10)
    monkeypatch.setattr(threads, "_SMALLEST_CHUNK_SECONDS", 1e-10)
    monkeypatch.setattr(sparse_pool, "_PAIRS_PER_PART", 5)
    monkeypatch.setattr("sparsenn._ops.pool.bands._MOST_UNBROKEN_PAIRS", 2000)
    monkeypatch.setattr(convert, "BLOCK_BYTES", 200)
    monkeypatch.setattr(blocks, "_SMALLEST_STREAMED_BYTES", 0)
    monkeypatch.setattr(blocks, "largest_cache_bytes", lambda: 0)
    monkeypatch.setattr(along, "SHORTEST_STREAMED_ROW", 0)
    monkeypatch.setattr(dense_pool, "_STREAMED_PLANE_CELLS", range(1 << 16))
    yield
    runtime_settings.changed()  # no plan made under these outlives them
