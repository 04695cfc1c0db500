"""Memory, measured as a subprocess's peak resident size after warm-up, and the limit on it."""

import sys
import textwrap

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from sparsenn._runtime import machine
from support import python, run
from table import every_call

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MEASURE = """
import ctypes, gc, re
def status(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
def growth(work):
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # else the work could hide in memory that compiling freed
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # resets the peak
    before = status("VmRSS")
    work()
    print(status("VmHWM") - before)
rng = np.random.default_rng(0)
attention = sparsenn.scaled_dot_product_attention
sparsenn.set_num_threads(2)
"""


def growths(code):
    """The MiB that each `growth(work)` in the code printed."""
    found = [float(line) for line in python(MEASURE + textwrap.dedent(code)).splitlines()]
    print("MiB:", found)
    return found


@pytest.mark.slow
@on_linux
def test_attention_with_dropout_is_linear_in_memory():
    usual, short, long = growths("""
        def stepper(shape, **options):
            q = rng.standard_normal(shape, np.float32)
            return lambda: sparsenn.vjp(attention, q, q, q, dropout_p=0.2, **options)[1](q)
        stepper((1, 5, 512, 2))()
        growth(stepper((16, 5, 4096, 2)))
        growth(stepper((1, 2, 4096, 2)))
        growth(stepper((1, 2, 40960, 2)))
    """)
    assert usual < 64
    assert long < 15 * short


@pytest.mark.slow
@on_linux
def test_many_small_passes_leak_nothing():
    (grown,) = growths("""
        weights = [rng.standard_normal((420, 420), np.float32) / 20 for _ in range(10)]
        def passes(count):
            for _ in range(count):
                x = weights[0][:1]
                for weight in weights:
                    x = sparsenn.dropout(sparsenn.relu(sparsenn.linear(x, weight)), 0.1)
                sparsenn.softmax(x)
        passes(100)
        growth(lambda: passes(20_000))
    """)
    assert grown < 5


@on_linux
def test_out_allocates_nothing_of_the_results_size():
    found = growths("""
        x, out = rng.standard_normal((2, 64, 512, 512), np.float32)  # 64 MiB each
        half, half_out = x.astype(np.float16), out.astype(np.float16)
        keys, pooled = x[:, :8].copy(), x[:, ::2, ::2].copy()
        for call in [
            lambda: sparsenn.relu(x, out=out),
            lambda: sparsenn.relu(x.swapaxes(0, 1).swapaxes(0, 1)[::-1], out=out),
            lambda: sparsenn.relu(half, out=half_out),
            lambda: sparsenn.relu_backward(x, x, out=out),
            lambda: sparsenn.dropout(x, out=out),
            lambda: sparsenn.softmax(x, 1, out=out),
            lambda: sparsenn.softmax_backward(x, x, out=out),
            lambda: sparsenn.max_pool2d(x, 3, 1, 1, out=out),
            lambda: sparsenn.max_pool2d_backward(pooled, x, 2, out=out),
            lambda: attention(x, keys, keys, out=out),
            lambda: sparsenn.linear(x, x[0], x[0, 0], out=out),
        ]:
            call()
            growth(call)
    """)
    assert max(found) < 8


@pytest.mark.slow
@on_linux
def test_pooling_a_huge_matrix():
    (grown,) = growths("""
        def step(side):
            x = sp.csr_array((np.ones(50), rng.integers(side, size=(2, 50))), shape=(side, side))
            y, backward = sparsenn.vjp(sparsenn.max_pool2d, x, 2, input_shape=x.shape)
            assert backward(y).sum() == 50
        step(10_000)
        growth(lambda: step(100_000))
    """)
    assert grown < 100


@on_linux
def test_mapped_strided_and_broadcast_inputs_are_not_copied(tmp_path):
    np.save(tmp_path / "heads.npy", np.ones((256, 64, 16, 64), np.float32))  # 64 MiB
    mapped, strided, masked = growths(f"""
        x = np.load({str(tmp_path / "heads.npy")!r}, mmap_mode="r").swapaxes(1, 2)
        x.sum()  # the file's own pages count as resident
        q = np.ones((4, 8192, 2), np.float32)
        mask = np.broadcast_to(np.zeros(8192, np.float16), (4, 8192, 8192))
        for call in [lambda: attention(x, x, x), lambda: sparsenn.softmax(x), lambda: attention(q, q, q, mask)]:
            call()
            growth(call)
    """)
    assert max(mapped, strided) < 64 + 8  # the result, and no copy
    assert masked < 8


@on_linux
def test_a_25_gb_array_is_never_made_under_a_cap_on_address_space():
    output = python(
        """
        import resource
        resource.setrlimit(resource.RLIMIT_AS, (4 * 2**30, 4 * 2**30))
        sparsenn.set_memory_limit(8 * 2**30)
        x = sp.csr_array((480, 7_200_000))
        print(sparsenn.relu(x).shape, sparsenn.max_pool1d(x, 2).shape, sparsenn.sparse_softmax(x).nnz)
        try:
            sparsenn.softmax(x)
        except MemoryError as error:
            print(error)
    """,
        env={"OPENBLAS_NUM_THREADS": "1", "SPARSENN_NUM_THREADS": "2"},
    )
    assert output.startswith("(480, 7200000) (480, 3600000) 0\nsoftmax: ")
    assert all(
        text in output for text in ("(480, 7200000)", "25.7 GiB", "8.0 GiB", "sparse_softmax", "set_memory_limit")
    )


@every_call
def test_every_op_honours_the_limit(call, path):
    sparsenn.set_memory_limit(64)
    with pytest.raises(MemoryError, match=f"^{call.function.__name__}: .*memory limit of 64 bytes"):
        call(path=path)


def test_auto_takes_the_path_that_fits(rng):
    x, weight = sp.random_array((1000, 1000), density=0.7, format="csr", rng=0), np.ones((300, 1000))
    sparsenn.set_memory_limit(6 * 2**20)  # the result fits, but not a dense copy of x
    np.testing.assert_allclose(run(sparsenn.linear, x, weight, path="auto"), x @ weight.T)
    with pytest.raises(MemoryError, match="pass path='auto'"):
        sparsenn.linear(x, weight, path="dense")


def test_a_broadcast_view_cannot_ask_for_more_than_the_limit():
    huge = np.broadcast_to(np.float32(1), (10**6, 10**6))
    for call in (
        sparsenn.relu,
        sparsenn.softmax,
        lambda x: sparsenn.linear(x, x),
        lambda x: sparsenn.scaled_dot_product_attention(x, x, x),
    ):
        with pytest.raises(MemoryError, match="memory limit"):
            call(huge)


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": "1048576", "cpu.max": "50000 100000"}),
        (
            "0::/a/b",
            {"a/memory.max": "1048576", "a/b/memory.max": "max", "a/b/cpu.max": "max 100000", "a/cpu.max": "1 1"},
        ),
        (
            "5:memory:/a\n4:cpu,cpuacct:/a",
            {"memory/a/memory.limit_in_bytes": "1048576", "cpu/cpu.cfs_quota_us": "9", "cpu/cpu.cfs_period_us": "9"},
        ),
    ],
)
def test_the_defaults_respect_a_container(groups, files, tmp_path, monkeypatch):
    for name, content in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    sparsenn.set_memory_limit(None)
    assert (sparsenn.get_memory_limit(), machine.usable_cpus()) == (2**20, 1)


@pytest.mark.parametrize("setter", [sparsenn.set_memory_limit, sparsenn.set_num_threads])
@pytest.mark.parametrize("value", [0, -1, 1.5, "8", True])
def test_bad_settings_raise(setter, value):
    with pytest.raises((TypeError, ValueError), match=f"^{setter.__name__}: "):
        setter(value)
