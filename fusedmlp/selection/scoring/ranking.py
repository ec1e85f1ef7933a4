"""The AUC as a mean over rows, so that it gets its intervals as the other metrics do."""

import numpy as np


def misranked(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A value for each row, whose mean is 1 − AUC and whose mean's variance is DeLong's.

    `scores` is [rows, classes]. Each class that occurs is ranked against the rest, and all weigh
    alike. At least two must occur.
    """
    total, classes = np.zeros(len(labels)), np.unique(labels)
    for label in classes:
        inside = labels == label
        own, others = scores[inside, label], scores[~inside, label]
        wrong = _share_above(own, others)
        total += (mean := wrong.mean())
        total[inside] += (wrong - mean) / inside.mean()
        total[~inside] += (_share_above(-others, -own) - mean) / (1 - inside.mean())
    return total / len(classes)


def ranking_worth(labels: np.ndarray, units: np.ndarray) -> float:
    """How many tosses of a coin vary as little as the AUC of a model that knows nothing.

    DeLong's variance sees no doubt in a class of one row. This bounds what it may claim.
    """
    counts = np.unique(np.unique(np.c_[labels, units], axis=0)[:, 0], return_counts=True)[1]
    return float(3 * (len(counts) - 1) ** 2 / np.sum(1 / counts))


def _share_above(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Of the others, for each value. A tie counts half."""
    ordered = np.sort(others)
    below = ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")
    return 1 - below / (2 * len(others))
