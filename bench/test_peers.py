"""Each row beside its peers. A wrong answer fails; a slow one is published as a loss."""

import pytest

from harness import measure
from rows import MODEL_TABLES, all_tables

CASES = [pytest.param(table, row, id=f"{table}: {row.name}") for table, rows in all_tables().items() for row in rows]


@pytest.mark.parametrize(("table", "row"), CASES)
def test_row(benchmark, results, table, row):
    results.add(table, row.name, benchmark.pedantic(measure, (row, table not in MODEL_TABLES)))
