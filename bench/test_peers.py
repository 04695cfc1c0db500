"""Each row beside its peers. A wrong answer fails; a slow one is published as a loss."""

import pytest

from harness import checked_sides, measure, on_threads
from report import README_ROWS
from rows import MODEL_TABLES, all_tables


def _case(table, row):
    kinds = {"readme": row.name in README_ROWS, "headline": row.headline, "inference": row.infers}
    marks = [getattr(pytest.mark, kind) for kind, applies in kinds.items() if applies]
    return pytest.param(table, row, id=f"{table}: {row.name}", marks=marks)


@pytest.mark.parametrize(("table", "row"), [_case(table, row) for table, rows in all_tables().items() for row in rows])
def test_row(request, results, table, row):
    if request.config.getoption("--check-only"):
        with on_threads(row.threads):
            checked_sides(row)
    else:
        record = request.getfixturevalue("benchmark").pedantic(measure, (row, table not in MODEL_TABLES))
        results.add(table, row.name, record)
