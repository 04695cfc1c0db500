"""Settings for the tests and the docstring examples."""

import pytest

import sparsenn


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
