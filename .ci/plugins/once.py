"""A pytest plugin that leaves out the tests which an earlier run has passed, so that CI runs each of them once."""

from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--passed", type=Path, metavar="FILE", help="skip the tests that it lists, and add those that pass"
    )


def pytest_configure(config):
    config.pluginmanager.register(Ledger(config))


class Ledger:
    def __init__(self, config):
        self._config = config
        self._path = config.getoption("--passed")
        self._passed = set(self._path.read_text("utf-8").splitlines()) if self._path.exists() else set()

    def pytest_collection_modifyitems(self, items):
        self._config.hook.pytest_deselected(items=[item for item in items if item.nodeid in self._passed])
        items[:] = [item for item in items if item.nodeid not in self._passed]

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            self._passed.add(report.nodeid)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self):
        if not hasattr(self._config, "workerinput"):  # xdist's workers report to the main process
            self._path.write_text("\n".join(sorted(self._passed)), "utf-8")
