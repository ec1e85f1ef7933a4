"""How much of a score is owed to which rows happened to be held out."""

import math

import numpy as np

from fusedmlp.data.dataset import blocks
from fusedmlp.selection.scoring.quality import Problem

FEWEST_UNITS = 5  # under this, the differences between groups say nothing
_Z = 1.96  # all intervals are at 95%
_RESAMPLES = 1000


class Sample:
    """A value for each of some rows. Copies of a row, or a group's rows, count as one draw."""

    def __init__(self, problem: Problem, rows: np.ndarray, values: np.ndarray) -> None:
        self._problem, self._rows, self.mean = problem, len(rows), float(values.mean())
        units = unit_of_each(problem, rows)
        if units.max() + 1 < FEWEST_UNITS:
            units = np.arange(len(rows))
        self._sums, self._counts = np.bincount(units, values), np.bincount(units)

    def noise(self) -> float:
        """One standard error, where the values are losses, in the problem's metric."""
        if self._problem.data.classes:
            low, high = self._wilson(1)
            return (high - low) / 2
        error = self._problem.error
        return error(self.mean + math.sqrt(self._variance())) - error(self.mean)

    def interval(self) -> tuple[float, float]:
        """Of the error, where the values are losses."""
        low, high = self._wilson(_Z) if self._problem.data.classes else self.bootstrap()
        return self._problem.error(low), self._problem.error(high)

    def bootstrap(self) -> tuple[float, float]:
        """An interval of the mean."""
        generator, count = np.random.default_rng(0), len(self._sums)
        means = np.empty(_RESAMPLES)
        for block in blocks(_RESAMPLES, count):
            drawn = generator.integers(count, size=(len(means[block]), count))
            means[block] = self._sums[drawn].sum(axis=1) / self._counts[drawn].sum(axis=1)
        low, high = np.quantile(means, [0.025, 0.975], method="nearest")
        return float(low), float(high)

    def _variance(self) -> float:
        return float(np.sum((self._sums - self.mean * self._counts) ** 2)) / self._rows**2

    def _wilson(self, z: float) -> tuple[float, float]:
        """Unlike a bootstrap, it has a width where no label was wrong."""
        share, variance = self.mean, self._variance()
        worth = min(share * (1 - share) / variance, self._rows) if variance else len(self._sums)
        centre = (worth * share + z**2 / 2) / (worth + z**2)
        reach = z * math.sqrt(worth * share * (1 - share) + z**2 / 4) / (worth + z**2)
        return min(max(centre - reach, 0), share), max(min(centre + reach, 1), share)


def unit_of_each(problem: Problem, rows: np.ndarray) -> np.ndarray:
    units = problem.split.units
    return np.unique(rows if units is None else units[rows], return_inverse=True)[1]
