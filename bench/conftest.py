"""Prints the results. With `--publish`, also merges them into this CPU's file and regenerates the documents."""

import re

import pytest

import report
from store import Results

_RESULTS = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--publish", action="store_true", help="store the rows that pass, and regenerate the tables")
    parser.addoption("--rows", action="append", metavar="REGEX", help="run only the rows whose 'table: name' matches")
    parser.addoption("--check-only", action="store_true", help="check answers and fill the caches, but time nothing")


def pytest_configure(config):
    config.addinivalue_line("markers", "readme: a row that the README shows")
    config.addinivalue_line("markers", "headline: one of the main rows of docs/benchmarks.md")
    config.addinivalue_line("markers", "inference: a whole model's inference, against the engines")
    config.option.benchmark_quiet = True  # its own table would show whole races, of all sides together
    config.stash[_RESULTS] = Results(is_saved=config.getoption("--publish", False))


def _is_wanted(item, config):
    is_race = item.originalname == "test_row"
    if config.getoption("--check-only") and not is_race:
        return False
    title = f"{item.callspec.params['table']}: {item.callspec.params['row'].name}" if is_race else item.name
    return any(re.search(pattern, title) for pattern in config.getoption("--rows") or [""])


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(item, config)])
    items[:] = [item for item in items if _is_wanted(item, config)]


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
