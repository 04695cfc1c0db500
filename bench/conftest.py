"""Prints the results. With `--publish`, also merges them into this CPU's file and regenerates the documents."""

import pytest

import report
from store import Results

_RESULTS = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--publish", action="store_true", help="store the rows that pass, and regenerate the tables")


def pytest_configure(config):
    config.option.benchmark_quiet = True  # its own table would show whole races, of all sides together
    config.stash[_RESULTS] = Results(is_saved=config.getoption("--publish", False))


@pytest.fixture
def results(pytestconfig):
    return pytestconfig.stash[_RESULTS]


def pytest_terminal_summary(terminalreporter, config):
    results = config.stash[_RESULTS]
    for name, text in report.sections(results.tables).items():
        terminalreporter.write(f"\n{name}\n{text}\n")
    if results.is_saved and results.tables:
        report.publish()
        terminalreporter.write(f"\nupdated {results.path.name}, README.md and docs/\n")
