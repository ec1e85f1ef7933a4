"""`python -m tests.zoo` prints the table of coverage in tests/zoo/coverage.md."""

from tests.zoo import ZOO
from tests.zoo.coverage import coverage_of, table

print(table({name: coverage_of(name) for name in sorted(ZOO)}))
