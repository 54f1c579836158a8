"""A row for every Relax operator that has a legalisation, with the value that it must give.

`tests/graph/test_catalogue.py` checks the values, and `python -m benchmarks.catalogue` estimates
the times beside stock's.
"""

from benchmarks.catalogue import arithmetic, layout, networks, reductions, vision
from benchmarks.catalogue.rows import Row

ROWS: dict[str, Row] = {
    name: row
    for family in (arithmetic, reductions, layout, networks, vision)
    for name, row in family.ROWS.items()
}
