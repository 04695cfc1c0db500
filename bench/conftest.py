"""Prints the results. After a whole run in which every answer was right, also publishes them."""

import pytest

from report import Results

_results = Results()


@pytest.fixture
def results():
    return _results


def pytest_configure(config):
    config.option.benchmark_quiet = True  # its own table would show whole rounds, of all sides together


def pytest_terminal_summary(terminalreporter, exitstatus, config):
    for section in _results.sections().values():
        terminalreporter.write(f"\n{section}\n")
    is_whole = not terminalreporter.stats.get("deselected") and all(
        argument.rstrip("/\\").endswith("bench") for argument in config.args
    )
    if exitstatus == 0 and is_whole and not config.option.collectonly:
        _results.publish()
        terminalreporter.write("\nupdated README.md and docs/\n")
