"""Each row beside its peers. A wrong answer fails; a slow one is published as a loss."""

import pytest

from harness import on_threads, race
from rows import all_tables


@pytest.mark.parametrize(
    ("table", "row"), [pytest.param(table, row, id=row.name) for table, rows in all_tables().items() for row in rows]
)
def test_row(benchmark, results, table, row):
    with on_threads(row.threads):
        sides = row.build()
        sides.verify()
        seconds = race(
            benchmark, {"ours": sides.ours, **sides.peers, **({"limit": sides.limit} if sides.limit else {})}
        )
    results.add_race(table, row, seconds, sides.note)
