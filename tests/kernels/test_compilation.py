"""The cache of compiled kernels, and the bounds checks that CI turns on."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest

import sparsenn_kernels
from sparsenn_kernels.runtime import fingerprint
from sparsenn_kernels.runtime.cache import _remove_outdated, locked
from support import python

COUNT = """
from sparsenn_kernels.runtime.kernel import compile_listeners
compiled = []
compile_listeners.append(compiled.append)
"""
RELU = COUNT + "print(sparsenn.relu(np.array([-1.0, 2.0])).tolist(), 'compiled' if compiled else 'loaded')"


@pytest.fixture
def cache(tmp_path):
    return {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}


@pytest.fixture
def installed(tmp_path):
    """A private copy of the kernels."""
    copy = tmp_path / "site" / "sparsenn_kernels"
    shutil.copytree(Path(sparsenn_kernels.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    return copy


def test_import_compiles_and_writes_nothing(cache):
    code = """
        from sparsenn_kernels.runtime import code
        print(len(code._loaded))
    """
    assert python(code, env=cache) == "0"
    assert not os.path.exists(cache["NUMBA_CACHE_DIR"])


@pytest.mark.slow
def test_a_damaged_file_is_compiled_again_and_replaced(cache):
    assert [python(RELU, env=cache) for _ in range(2)] == ["[0.0, 2.0] compiled", "[0.0, 2.0] loaded"]
    truncated, flipped, *_ = Path(cache["NUMBA_CACHE_DIR"]).rglob("*.nbc")
    truncated.write_bytes(truncated.read_bytes()[:500])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 4] ^= 1
    flipped.write_bytes(content)
    assert python(RELU + "; print(len(compiled))", env=cache) == "[0.0, 2.0] compiled\n2"
    assert python(RELU, env=cache) == "[0.0, 2.0] loaded"


@pytest.mark.slow
def test_an_edited_helper_takes_effect(installed):
    env = {"PYTHONPATH": str(installed.parent), "NUMBA_CACHE_DIR": None}
    assert python(RELU, env=env) == "[0.0, 2.0] compiled"
    helper = installed / "lang" / "vector.py"
    helper.write_text(helper.read_text().replace("select(challenger > holder,", "select(challenger <= holder,"))
    assert python(RELU, env=env) == "[-1.0, 0.0] compiled"


@pytest.mark.slow
def test_an_edit_discards_only_the_kernels_that_it_can_affect(installed):
    env = {"PYTHONPATH": str(installed.parent), "NUMBA_CACHE_DIR": None}
    code = COUNT + "sparsenn.relu(np.ones(3)); sparsenn.softmax(np.ones(3)); print(*compiled)"
    left_by_an_upgrade = installed / "__pycache__" / "sparsenn-0123456789abcdef"
    left_by_an_upgrade.mkdir(parents=True)
    assert "softmax" in python(code, env=env)
    before = set(installed.rglob("*.nbc"))
    with (installed / "relu.py").open("a") as source:
        source.write("# edited\n")
    assert python(code, env=env) == "relu_dense_forward"
    after = set(installed.rglob("*.nbc"))
    assert len(before - after) == len(after - before) == 1
    assert not left_by_an_upgrade.exists()


def test_a_shared_folder_loses_only_outdated_kernels_that_are_long_unused(tmp_path):
    digest = min(fingerprint.current_digests())
    ours = tmp_path / f"relu_1_from_{digest}.nbc"
    outdated = tmp_path / f"relu_2_from_{digest}_0123456789ab.nbc"
    of_another_install = tmp_path / "relu_3_from_0123456789ab.nbc"
    for path in (ours, outdated, of_another_install):
        path.touch()
    for path in (ours, outdated):
        os.utime(path, (0, 0))
    _remove_outdated(tmp_path)
    assert set(tmp_path.iterdir()) == {ours, of_another_install}


HOLD_THE_LOCK = """
import os, sys
from sparsenn_kernels.runtime import cache
with cache.locked("held"):
    if os.fork():
        print("locked", flush=True)
    sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX locks")
def test_the_lock_is_per_kernel_and_dies_with_its_holder_though_a_fork_lives_on(cache, monkeypatch):
    class Waited(Exception):
        pass

    def would_wait(name):
        with mock.patch("time.sleep", side_effect=Waited), suppress(Waited), locked(name):
            return False
        return True

    folder = Path(cache["NUMBA_CACHE_DIR"], "sparsenn")
    monkeypatch.setattr("sparsenn_kernels.runtime.cache.writable_folder", lambda: folder)
    command = [sys.executable, "-c", HOLD_THE_LOCK]
    with subprocess.Popen(command, env=os.environ | cache, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"locked\n"
        assert would_wait("held")
        assert not would_wait("another")
        with mock.patch("sparsenn_kernels.runtime.cache._LONGEST_WAIT_SECONDS", 0.05), locked("held"):
            assert holder.poll() is None  # a suspended holder doesn't block the others for ever
        holder.kill()
        holder.wait()
        assert not would_wait("held")


@pytest.mark.slow
def test_other_targets_and_options_do_not_share_code(cache):
    python(RELU, env=cache)
    for setting in ({"NUMBA_CPU_NAME": "generic"}, {"NUMBA_BOUNDSCHECK": "1"}):
        assert python(RELU, env=cache | setting) == "[0.0, 2.0] compiled"


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's folders")
@pytest.mark.slow
def test_a_read_only_install_with_and_without_a_home(installed, tmp_path):
    (installed / "__pycache__").touch()  # a file in the folder's place stops even root
    env = {
        "PYTHONPATH": str(installed.parent),
        "NUMBA_CACHE_DIR": None,
        "XDG_CACHE_HOME": None,
        "SPARSENN_CONFIG_DIR": None,
    }
    code = RELU + "; sparsenn.relu(sp.eye_array(2))"
    assert python(code, env=env | {"HOME": "/dev/null"}) == "[0.0, 2.0] compiled"
    assert [python(RELU, env=env | {"HOME": str(tmp_path)}) for _ in range(2)] == [
        "[0.0, 2.0] compiled",
        "[0.0, 2.0] loaded",
    ]


@pytest.mark.slow
def test_cold_processes_compile_each_kernel_once_between_them(cache):
    kinds = ["float32", "float64", "int32", "int16"]

    def relu_of(kinds):
        return python(
            COUNT
            + f"print([sparsenn.relu(np.array([-1, 2], kind)).sum().item() == 2 for kind in {kinds}], len(compiled))",
            env=cache,
        )

    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(relu_of, [kinds[at:] + kinds[:at] for at in range(4)]))
    assert all("False" not in output for output in outputs)
    compilations = sum(int(output.split()[-1]) for output in outputs)
    assert compilations == len(list(Path(cache["NUMBA_CACHE_DIR"]).rglob("*.nbc")))
    assert relu_of(kinds) == f"{[True] * 4} 0"


@pytest.mark.slow
def test_bounds_checks_cover_vectors_tails_and_single_elements(cache):
    code = """
        from sparsenn._runtime.threads import run_kernel
        from sparsenn_kernels import csr, relu
        x, room = np.ones(1000), np.ones(2000)
        for call in [
            lambda: run_kernel(relu.relu_dense_forward, (room, (x,), False), 1000, 0),
            lambda: run_kernel(relu.relu_dense_forward, (room, (x,), False), 1001, 0),
            lambda: run_kernel(relu.relu_dense_forward, (x, (room,), False), 2000, 1e-3),
            lambda: csr.inspect_structure(np.zeros(3, int), np.zeros(0, int), 3, 1, 0),
        ]:
            try:
                print(call())
            except IndexError:
                print("caught")
    """
    assert python(code, env=cache | {"NUMBA_BOUNDSCHECK": "1"}).split() == ["None", "caught", "caught", "caught"]


@pytest.mark.slow
def test_kernels_from_one_factory_do_not_share_code(cache):
    code = """
        from sparsenn_kernels.runtime.kernel import kernel
        def adding(amount):
            def add(value):
                return value + amount
            return kernel(add)
        print(adding(1)(0), adding(2)(0))
    """
    assert [python(code, env=cache) for _ in range(2)] == ["1 2", "1 2"]


@pytest.mark.parametrize("is_terminal", [True, False])
@pytest.mark.slow
def test_each_compilation_is_logged_and_a_terminal_gets_one_line(cache, is_terminal):
    code = f"""
        import io, logging, sys
        from sparsenn_kernels.runtime import reporting
        class Screen(io.StringIO):
            def isatty(self):
                return {is_terminal}
        sys.stderr, reporting._PATIENCE_SECONDS = Screen(), 1e-3
        logging.basicConfig(level="INFO", stream=sys.stdout, format="%(name)s %(message)s")
        for dtype in ("f4", "f8", "f4"):
            sparsenn.relu(np.ones(3, dtype))
        print(sys.stderr.getvalue().count("compiling kernels"))
    """
    *logged, notices = python(code, env=cache).splitlines()
    assert sum(line.startswith("sparsenn compiled relu") for line in logged) == 2
    assert int(notices) == is_terminal


def test_only_one_file_uses_what_is_private_to_numba():
    package = Path(sparsenn_kernels.__file__).parent
    assert [path.name for path in package.rglob("*.py") if "numba.core" in path.read_text()] == ["numba_private.py"]
