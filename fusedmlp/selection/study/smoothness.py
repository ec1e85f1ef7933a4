"""The smoothness probe: how fast a Chebyshev fit's residual falls with its degree."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from fusedmlp.data.dataset import Dataset

DEGREE = 12
UNKNOWN = "cannot tell"
_SAMPLES_PER_COEFFICIENT = 5
_MOST_COEFFICIENTS = 2_000  # degree 12 in four dimensions has 1,820
_QUICK_COEFFICIENTS = 500  # where degree 12 is out of reach anyway
_USUAL_SAMPLES = 4_000
_MOST_INPUTS = 7
_EXACT = 1e-4
_FAST_DECAY = 0.05
_UNRESOLVED = 0.5
_NO_DECAY = 0.9
# Uniform samples put 10% in each outer tenth of their range; normal ones put in under 1%.
_LEAST_AT_EACH_END = 0.03


@dataclass(frozen=True)
class Smoothness:
    """One target's verdict. Entry m of each tuple belongs to total degree m.

    `residuals` are e_m, corrected for degrees of freedom and divided by the target's standard
    deviation. `tail_ratios` are r_m, from the fit of the highest degree. `decay` is q, the last
    residual over the one at half its degree.
    """

    target: str
    verdict: str
    reason: str
    residuals: tuple[float, ...] = ()
    tail_ratios: tuple[float, ...] = ()
    decay: float | None = None


@dataclass(frozen=True)
class Probe:
    """Smooth only if every target is; otherwise the verdict of the first that is not."""

    verdict: str
    reason: str
    samples: int
    targets: tuple[Smoothness, ...]


def probe_smoothness(data: Dataset, rows: np.ndarray | None = None) -> Probe:
    """Probe the given rows, by default all."""
    rows = np.arange(len(data.x)) if rows is None else rows
    most = _SAMPLES_PER_COEFFICIENT * _MOST_COEFFICIENTS
    rows = rows[np.random.default_rng(0).permutation(len(rows))[:most]]
    if data.classes:
        return _declined(data, "class labels are not a function that can be smooth")
    x = data.x[rows]
    x = x[:, x.max(axis=0) > x.min(axis=0)].astype(np.float64)
    inputs = x.shape[1]
    if inputs == 0:
        return _declined(data, "every input is constant")
    if inputs > _MOST_INPUTS:
        why = f"{inputs:,} inputs are too many: polynomials of useful degree need {_MOST_INPUTS}"
        return _declined(data, f"{why} or fewer")
    affordable = _MOST_COEFFICIENTS
    if _terms(inputs, DEGREE) > affordable:
        affordable = _QUICK_COEFFICIENTS
    affordable = min(affordable, len(x) // _SAMPLES_PER_COEFFICIENT)
    degree = max((m for m in range(DEGREE + 1) if _terms(inputs, m) <= affordable), default=0)
    if degree < 2:
        return _declined(data, _shortfall(inputs, len(x)))
    samples = min(len(x), max(_USUAL_SAMPLES, _SAMPLES_PER_COEFFICIENT * _terms(inputs, degree)))
    low, high = x.min(axis=0), x.max(axis=0)
    x, y = (2 * (x - low) / (high - low) - 1)[:samples], data.y[rows[:samples]]

    fit = _Fit(x, degree, len(rows))
    results = tuple(map(fit.examine, data.target_names, y.T))
    first = next((one for one in results if one.verdict != "smooth"), results[0])
    which = f"for {first.target!r}, " if len(results) > 1 else ""
    return Probe(first.verdict, which + first.reason, samples, results)


def _declined(data: Dataset, reason: str) -> Probe:
    targets = tuple(Smoothness(name, UNKNOWN, reason) for name in data.target_names)
    return Probe(UNKNOWN, reason, 0, targets)


def _terms(inputs: int, degree: int) -> int:
    return math.comb(inputs + degree, degree)


def _shortfall(inputs: int, rows: int) -> str:
    terms = _terms(inputs, DEGREE)
    if terms > _MOST_COEFFICIENTS:
        return f"degree {DEGREE} in {inputs} inputs takes {terms:,} coefficients, too many to fit"
    needed = _SAMPLES_PER_COEFFICIENT * terms
    return f"{rows:,} samples are too few: degree {DEGREE} needs {needed:,}"


def _factorise(x: np.ndarray, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """QR of the basis in order of total degree, which holds the fit of every lower degree too."""
    inputs = x.shape[1]
    polynomials = [chebvander(column, degree).T.copy() for column in x.T]
    design = np.ones((_terms(inputs, degree), len(x)))
    terms = (
        term
        for total in range(degree + 1)
        for term in itertools.combinations_with_replacement(range(inputs), total)
    )
    for row, term in zip(design, terms, strict=True):
        for axis in set(term):
            row *= polynomials[axis][term.count(axis)]
    return np.linalg.qr(design.T)


class _Fit:
    """The polynomials on samples `x` in [−1, 1], which were drawn from so many `rows`."""

    def __init__(self, x: np.ndarray, degree: int, rows: int) -> None:
        self.inputs, self.degree = x.shape[1], degree
        self.basis, self.triangle = _factorise(x, degree)
        pivots = np.abs(np.diag(self.triangle))
        self.determined = pivots.min() > 1e-8 * pivots.max()
        self.doubt = None  # why only an exact fit would prove anything about these samples
        if degree < DEGREE:
            self.doubt = _shortfall(self.inputs, rows)
        elif min((x < -0.8).mean(axis=0).min(), (x > 0.8).mean(axis=0).min()) < _LEAST_AT_EACH_END:
            self.doubt = "the inputs thin out towards the ends of their range, as Gaussian ones do"
        elif not self.determined:
            self.doubt = "the inputs take few distinct values or depend on each other"

    def examine(self, name: str, y: np.ndarray) -> Smoothness:
        if y.max() == y.min() or y.std() == 0:  # the squares of tiny values underflow
            return Smoothness(name, UNKNOWN, "the target is constant")
        mean, deviation = y.mean(), y.std(ddof=1)
        centred = (y - mean) / deviation
        projection = self.basis.T @ centred
        unexplained = np.sum((centred - self.basis @ projection) ** 2)
        counts = [_terms(self.inputs, m) for m in range(self.degree + 1)]
        residuals = tuple(
            math.sqrt((unexplained + np.sum(projection[count:] ** 2)) / (len(y) - count))
            for count in counts
        )
        ratios: tuple[float, ...] = ()
        if self.determined:
            coefficients = np.linalg.solve(self.triangle, projection)
            coefficients[0] += mean / deviation
            ratios = tuple(
                float(np.linalg.norm(tail) / max(float(np.linalg.norm(head)), 1e-300))
                for head, tail in (np.split(coefficients, [count]) for count in counts[:-1])
            )
        decay = residuals[-1] / max(residuals[self.degree // 2], 1e-300)
        return Smoothness(name, *self._judge(residuals[-1], decay), residuals, ratios, decay)

    def _judge(self, residual: float, decay: float) -> tuple[str, str]:
        left = f"degree {self.degree} leaves {residual:.2g} of the target's spread"
        if residual < _EXACT:
            return "smooth", left
        if self.doubt:
            return UNKNOWN, self.doubt
        trend = f"{left}, {decay:.2g} times what degree {self.degree // 2} leaves"
        if decay < _FAST_DECAY:
            return "smooth", trend
        if residual > _UNRESOLVED:
            return "unresolved", f"{left}: fast oscillation, or mostly noise"
        if self.inputs >= 4:
            return UNKNOWN, f"{trend}, and in {self.inputs} inputs noise and roughness look alike"
        if decay > _NO_DECAY:
            return "noise floor", f"{trend}: what remains looks like noise"
        return "rough", f"{trend}: a kink or a step, or else a smooth but narrow peak"
