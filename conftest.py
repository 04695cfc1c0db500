"""Settings for the tests and the docstring examples."""

import gc

import pytest

import sparsenn

# Looking for examples imports a module, and this one, which has none, needs the `autograd` extra.
collect_ignore = ["sparsenn/_tools/primitives.py"]

gc.set_threshold(50_000)  # at the default, collecting takes a tenth of the time to compile a kernel


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("slow: add --slow to run it")


@pytest.fixture(autouse=True, scope="session")
def _no_user_profile(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARSENN_CONFIG_DIR", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(autouse=True)
def _restore_settings():
    threads = sparsenn.get_num_threads()
    yield
    sparsenn.set_num_threads(threads)
    sparsenn.set_memory_limit(None)
