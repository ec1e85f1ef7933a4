"""What a constant, a linear model and gradient boosting answer on the same test rows."""

import warnings
from typing import Any

import numpy as np

from fusedmlp.selection.deadline import Deadline
from fusedmlp.selection.scoring.quality import Problem

CONSTANT, LINEAR, BOOSTING = "constant", "linear", "gradient_boosting"
# They keep a baseline to seconds. Boosting grows a tree for each class or target in each round.
_MOST_ROWS = 100_000
_MOST_WORK = 2 * 10**7  # rows × inputs × outputs
_FEWEST_ROWS = 2_000
_MOST_BOOSTED = 5_000  # inputs × outputs


def baseline_answers(
    problem: Problem, seed: int, deadline: Deadline, notes: list[str]
) -> dict[str, np.ndarray]:
    """scikit-learn's defaults, fitted to the training rows. The constant is always there."""
    from sklearn import ensemble, linear_model, pipeline, preprocessing
    from threadpoolctl import threadpool_limits

    data, train, seed = problem.data, problem.split.train, seed % 2**32
    if data.classes:
        linear = linear_model.LogisticRegression(max_iter=300)
        boosting = ensemble.HistGradientBoostingClassifier(random_state=seed)
    else:
        linear = linear_model.Ridge()
        boosting = ensemble.HistGradientBoostingRegressor(random_state=seed)
    models = {LINEAR: pipeline.make_pipeline(preprocessing.StandardScaler(), linear)}
    if data.inputs * data.outputs <= _MOST_BOOSTED:
        models[BOOSTING] = boosting
    else:
        notes.append(
            "No gradient-boosting baseline: too many inputs and outputs to fit it quickly."
        )
    answers = constant_answers(problem)
    most = min(max(_MOST_WORK // (data.inputs * data.outputs), _FEWEST_ROWS), _MOST_ROWS)
    if len(train) > most:
        train = np.sort(np.random.default_rng(seed).choice(train, most, replace=False))
        notes.append(f"The linear and boosting baselines saw {most:,} of the training rows.")
    # On a busy machine, boosting's threads wait for each other far longer than they work.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        for name, model in models.items():
            try:
                if deadline.passed:
                    raise ValueError("the time budget ran short")
                answers[name] = _answers(name, model, problem, train)
            except ValueError as error:  # such as a class of one row, which boosting cannot split
                notes.append(f"No {name.replace('_', '-')} baseline: {str(error).split('.')[0]}.")
    return answers


def constant_answers(problem: Problem) -> dict[str, np.ndarray]:
    from sklearn import dummy

    constant = dummy.DummyClassifier() if problem.data.classes else dummy.DummyRegressor()
    return {CONSTANT: _answers(CONSTANT, constant, problem, problem.split.train)}


def _answers(name: str, model: Any, problem: Problem, train: np.ndarray) -> np.ndarray:
    data, scaling = problem.data, problem.scaling
    x, unseen = (
        scaling.inputs(data.x[rows]) if name != CONSTANT else np.empty((len(rows), 1))
        for rows in (train, problem.split.test)
    )
    if not data.classes and name != BOOSTING:  # all targets in one fit
        return np.asarray(model.fit(x, data.y[train]).predict(unseen)).reshape(len(unseen), -1)
    return np.stack([model.fit(x, y).predict(unseen) for y in data.y[train].T], axis=1)
