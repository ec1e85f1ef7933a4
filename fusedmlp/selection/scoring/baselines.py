"""What a constant, a linear model and gradient boosting output for the same test rows."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fusedmlp.selection.deadline import Deadline, now
from fusedmlp.selection.scoring.quality import MAE, Problem

CONSTANT, LINEAR, BOOSTING = "constant", "linear", "gradient_boosting"
# They keep a baseline to seconds. Boosting grows a tree for each class or target in each round.
_MOST_ROWS = 100_000
_MOST_WORK = 2 * 10**7  # rows × inputs × outputs
_FEWEST_ROWS = 2_000
_MOST_BOOSTED = 100_000  # inputs × outputs; a round cannot be cut short
_BOOSTING_SECONDS = 30
_ROUNDS = 100  # scikit-learn's default


def baseline_answers(
    problem: Problem, seed: int, deadline: Deadline, notes: list[str]
) -> dict[str, np.ndarray]:
    """scikit-learn's defaults, fitted to the training rows. The constant is always there."""
    from threadpoolctl import threadpool_limits

    data, train, seed = problem.data, problem.split.train, seed % 2**32
    most = min(max(_MOST_WORK // (data.inputs * data.outputs), _FEWEST_ROWS), _MOST_ROWS)
    if len(train) > most:
        train = np.sort(np.random.default_rng(seed).choice(train, most, replace=False))
        notes.append(f"The linear and boosting baselines saw {most:,} of the training rows.")
    x, unseen = (problem.scaling.inputs(data.x[rows]) for rows in (train, problem.split.test))
    boosted = partial(_boosted, seed=seed, deadline=deadline, notes=notes)
    answers = constant_answers(problem)
    import sklearn.ensemble  # noqa: F401  # the limit below reaches only libraries that are loaded

    # On a busy machine, boosting's threads wait for each other far longer than they work.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        for name, fit in ((LINEAR, _linear), (BOOSTING, boosted)):
            try:
                _require_time(deadline)
                answers[name] = _outputs(problem, fit(problem, x, data.y[train]), unseen)
            except ValueError as error:  # also scikit-learn's, for a class of one row
                notes.append(f"No {name.replace('_', '-')} baseline: {str(error).split('.')[0]}.")
    return answers


def constant_answers(problem: Problem) -> dict[str, np.ndarray]:
    y = problem.data.y[problem.split.train]
    if heads := problem.data.heads:
        counts = [np.bincount(y[:, place], minlength=size) for place, size in enumerate(heads)]
        row = _logarithm(np.concatenate(counts) / len(y))
    else:
        row = np.median(y, axis=0) if problem.kind == MAE else y.mean(axis=0)
    return {CONSTANT: np.tile(row, (len(problem.split.test), 1))}


def _linear(problem: Problem, x: np.ndarray, y: np.ndarray) -> list[Any]:
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if not problem.data.classes:  # all targets in one fit
        return [make_pipeline(StandardScaler(), Ridge()).fit(x, y)]
    logistic = partial(LogisticRegression, max_iter=300)
    return [make_pipeline(StandardScaler(), logistic()).fit(x, target) for target in y.T]


def _boosted(
    problem: Problem, x: np.ndarray, y: np.ndarray, seed: int, deadline: Deadline, notes: list[str]
) -> list[Any]:
    """A model for each target, with as many rounds as its share of the time allows."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    if problem.data.inputs * problem.data.outputs > _MOST_BOOSTED:
        raise ValueError("too many inputs and outputs to fit it quickly")
    deadline = Deadline(min(deadline.at, now() + _BOOSTING_SECONDS))
    kind = HistGradientBoostingClassifier if problem.data.classes else HistGradientBoostingRegressor
    loss = {"loss": "absolute_error"} if problem.kind == MAE else {}
    models = []
    for place, target in enumerate(y.T):
        _require_time(deadline)
        started, own = now(), deadline.share(1 / (y.shape[1] - place))
        model = kind(max_iter=1, warm_start=True, random_state=seed, **loss).fit(x, target)
        while (done := model.n_iter_) == model.max_iter < _ROUNDS:  # unless it stopped by itself
            if not (more := int(own.left * done / max(now() - started, 1e-6))):
                break
            model.set_params(max_iter=min(done + more, _ROUNDS)).fit(x, target)
        models.append(model)
    if cut := [one.n_iter_ for one in models if one.n_iter_ == one.max_iter < _ROUNDS]:
        notes.append(f"Gradient boosting had time for {min(cut)} of its {_ROUNDS} rounds.")
    return models


def _require_time(deadline: Deadline) -> None:
    if deadline.passed:
        raise ValueError("its time ran out")


def _outputs(problem: Problem, models: Sequence[Any], x: np.ndarray) -> np.ndarray:
    """As a network's: a value for each target, or a score for each class."""
    if not problem.data.classes:
        return np.column_stack([model.predict(x) for model in models])
    heads = [np.zeros((len(x), size)) for size in problem.data.heads]
    for head, model in zip(heads, models, strict=True):
        head[:, model.classes_] = model.predict_proba(x)[:, : len(model.classes_)]
    return _logarithm(np.hstack(heads))


def _logarithm(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, np.finfo(np.float64).tiny))
