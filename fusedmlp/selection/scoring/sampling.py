"""How much of a score is owed to which rows happened to be held out."""

import math

import numpy as np

from fusedmlp.selection.scoring.quality import AUC, SHARES, Problem

_FEWEST_UNITS = 5  # under this, the differences between groups say nothing
_Z = 1.96  # all intervals are at 95%
_RESAMPLES = 1000
_BATCH_VALUES = 2**20  # of the resamples that are in memory at once


class Sample:
    """A value for each of some rows. Copies of a row, or a group's rows, count as one draw.

    `worth` is the most independent draws that the rows can stand for.
    """

    def __init__(self, problem: Problem, rows: np.ndarray, values: np.ndarray) -> None:
        self._problem, self._rows, self.mean = problem, len(rows), float(values.mean())
        groups = problem.split.units
        units = np.unique(rows if groups is None else groups[rows], return_inverse=True)[1]
        self.few_units = units.max() + 1 < _FEWEST_UNITS
        if self.few_units:
            units = np.arange(len(rows))
        self._sums, self._counts = np.bincount(units, values), np.bincount(units)
        self.worth = float(len(rows))
        if problem.kind == AUC:
            self.worth = min(_ranking_worth(labels, units) for labels in problem.data.y[rows].T)

    def noise(self) -> float:
        """One standard error, where the values are losses, in the problem's metric."""
        if self._problem.kind in SHARES:
            low, high = self._wilson(1)
            return (high - low) / 2
        error = self._problem.error
        return error(self.mean + math.sqrt(self._variance())) - error(self.mean)

    def interval(self) -> tuple[float, float]:
        """Of the error, where the values are losses."""
        low, high = self._wilson(_Z) if self._problem.kind in SHARES else self.bootstrap()
        return self._problem.error(low), self._problem.error(high)

    def bootstrap(self) -> tuple[float, float]:
        """An interval of the mean."""
        from scipy.stats import bootstrap  # type: ignore[import-untyped, unused-ignore]

        if len(self._sums) == 1:  # which SciPy refuses
            return self.mean, self.mean
        with np.errstate(over="ignore"):  # in its standard error, which is not used
            low, high = bootstrap(
                (self._sums, self._counts),
                lambda sums, counts, axis: sums.sum(axis) / counts.sum(axis),
                n_resamples=_RESAMPLES,
                batch=max(_BATCH_VALUES // len(self._sums), 1),
                paired=True,
                method="percentile",
                rng=0,
            ).confidence_interval
        return float(low), float(high)

    def _variance(self) -> float:
        return float(np.sum((self._sums - self.mean * self._counts) ** 2)) / self._rows**2

    def _wilson(self, z: float) -> tuple[float, float]:
        """Unlike a bootstrap, it has a width where no label was wrong."""
        share, variance = self._problem.error(self.mean), self._variance()
        worth = min(share * (1 - share) / variance if variance else len(self._sums), self.worth)
        centre = (worth * share + z**2 / 2) / (worth + z**2)
        reach = z * math.sqrt(worth * share * (1 - share) + z**2 / 4) / (worth + z**2)
        return min(max(centre - reach, 0), share), max(min(centre + reach, 1), share)


def _ranking_worth(labels: np.ndarray, units: np.ndarray) -> float:
    """How many tosses of a coin vary as little as the AUC of a model that knows nothing.

    DeLong's variance sees no doubt in a class of one row. This bounds what it may claim.
    """
    counts = np.unique(np.unique(np.c_[labels, units], axis=0)[:, 0], return_counts=True)[1]
    return float(3 * (len(counts) - 1) ** 2 / np.sum(1 / counts))
