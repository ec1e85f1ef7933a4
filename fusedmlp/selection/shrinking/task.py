"""What the smaller models are scored on: the labels where they can be, else the original."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fusedmlp.data.dataset import Dataset, Label
from fusedmlp.data.table import listing
from fusedmlp.deployment.activations import IDENTITY, Activations, activation_module
from fusedmlp.deployment.scaling import fit_scaling
from fusedmlp.errors import InputError
from fusedmlp.selection.scoring.quality import Classes, Problem, answers_of, show_error
from fusedmlp.selection.shrinking.folding import USUAL_ACTIVATIONS, PlainChain
from fusedmlp.selection.shrinking.original import GIVE_THE_MODULE, Original
from fusedmlp.selection.shrinking.refit import least_squares
from fusedmlp.selection.shrinking.teacher import spaced
from fusedmlp.wording import plural

_CHECKED_ROWS = 1000
_CLEARLY_BETTER = 0.5  # the error of another reading, over that of the one that was taken
_GOOD = 0.25  # of a constant's error. Under it, a model that could be improved is still no suspect.
_FEWEST_ROWS_BETTER = 5


@dataclass(frozen=True)
class Task:
    """Unless it is `labelled`, the problem's targets are the original's own answers."""

    problem: Problem
    labelled: bool
    warning: str | None = None
    useless: bool = False
    truth: np.ndarray | None = None  # [rows, targets]: each row's classes, where it has labels

    def classes(self, outputs: np.ndarray) -> np.ndarray | None:
        """As in `truth`. None for a model of values, or for one that overflows."""
        classes = self.problem.data.classes
        if not (np.isfinite(outputs).all() and (classes or self.truth is not None)):
            return None
        kind = self.problem.activations
        return answers_of(outputs, classes) if classes else _parted(outputs, kind)


def set_task(original: Original, data: Dataset, task: str | None) -> Task:
    labels = _labels(data)
    data = replace(data, notes=(*data.notes, *original.notes))
    outputs, classes = original.outputs, original.classes
    if task == "classification" and not classes and outputs > 1:
        classes = (tuple(range(outputs)),)
    if not labels:
        hint = " For classes, pass --task classification." * (task is None and not classes)
        note = f"No labels, so the original's answers are the targets.{hint * (outputs > 1)}"
        return Task(_taught(original, data, classes, note), labelled=False)

    parts_two = outputs == len(labels) == 1 and len(np.unique(labels[0])) == 2
    if parts_two := parts_two and task != "regression" and not original.target_names:
        positive = labels[0] == np.unique(labels[0])[1]
        scored = replace(data, y=positive[:, None].astype(int), classes=((0, 1),))
    else:
        scored = _with_labels(original, data, labels, task)
    warning, useless = _doubt(original, problem := _problem(original, scored))
    if parts_two:
        note = (
            "One output parts two classes, so the table measures how near it is to the original's."
        )
        return Task(_taught(original, data, (), note), False, warning, useless, scored.y)
    if useless:
        note = "The original's answers are the targets, since the labels do not match them."
        return Task(_taught(original, scored, scored.classes, note), False, warning, useless)
    return Task(problem, True, warning, truth=scored.y if scored.classes else None)


def _parted(outputs: np.ndarray, activations: Activations) -> np.ndarray:
    """The class of each row, where a single output parts two."""
    return outputs > float(activation_module(activations.output)(torch.zeros(1)))


def _labels(data: Dataset) -> list[np.ndarray]:
    """Each target's values as the table has them."""
    if not data.classes:
        return list(data.y.T)
    return [np.array(head)[places] for head, places in zip(data.classes, data.y.T, strict=True)]


def _problem(original: Original, data: Dataset) -> Problem:
    scaling = fit_scaling(data, data.split.train)
    if original.chain:  # a column that is constant here may vary in use, so it keeps its weights
        scale = scaling.input_scale
        scaling = replace(scaling, input_scale=np.where(scale, scale, 1))
    if original.activations.output != IDENTITY:  # nothing can be folded through it
        scaling = scaling.only(np.array(True), np.array(False))
    return Problem(data, scaling, original.activations)


def _taught(original: Original, data: Dataset, classes: Classes, note: str) -> Problem:
    if not np.isfinite(outputs := original.teacher(data.x)).all():
        raise InputError(f"{original.source} overflows on the rows of {data.source}")
    y = answers_of(outputs, classes)
    names = original.target_names or data.target_names
    if len(names) != y.shape[1]:
        names = tuple(f"y{place}" for place in range(y.shape[1])) if y.shape[1] > 1 else ("y",)
    data = replace(data, y=y, classes=classes, target_names=names, notes=(*data.notes, note))
    return _problem(original, data)


def _with_labels(
    original: Original, data: Dataset, labels: list[np.ndarray], task: str | None
) -> Dataset:
    outputs, classes, notes = original.outputs, original.classes, data.notes
    numeric = all(one.dtype.kind in "biuf" for one in labels)
    if not classes and numeric and len(labels) == outputs:
        y = np.stack(labels, axis=1).astype(np.float64)
        one_hot = outputs > 1 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all()
        if task == "regression" or not (one_hot or task):
            return replace(data, y=y, classes=())
        if one_hot:
            labels, data = [y.argmax(axis=1)], replace(data, target_names=("class",))
    if len(labels) != (len(classes) or 1) or outputs == 1 or task == "regression":
        raise InputError(
            f"{original.source} has {plural(outputs, 'output')}, which the "
            f"{'numbers' if numeric else 'labels'} of {listing(data.target_names)} do not fit; "
            "give a target for each output, or one of classes, or --ignore them"
        )
    if not classes:
        seen = np.unique(labels[0])
        classes = (tuple(range(outputs)),)
        if not (numeric and np.isin(seen, classes[0]).all()):
            classes = (tuple(map(_label, seen.tolist())),)
            notes += (f"The outputs are taken to be, in order, {listing(classes[0])}.",)
        if len(classes[0]) != outputs:
            raise InputError(
                f"{original.source} has {outputs:,} outputs, but {data.target_names[0]!r} has "
                f"{len(seen):,} classes ({listing(classes[0])}); number the labels from 0, as the "
                "outputs are, or --ignore them"
            )
    columns = [_places(*each) for each in zip(labels, classes, data.target_names, strict=True)]
    return replace(data, y=np.stack(columns, axis=1), classes=classes, notes=notes)


def _label(value: Any) -> Label:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _places(values: np.ndarray, head: tuple[Label, ...], name: str) -> np.ndarray:
    seen, codes = np.unique(values, return_inverse=True)
    places = {str(label): place for place, label in enumerate(head)}
    texts = [str(_label(value)) for value in seen.tolist()]
    if unknown := [text for text in texts if text not in places]:
        raise InputError(f"the model has no output for {listing(unknown)} in {name!r}")
    return np.array([places[text] for text in texts])[codes]


def _doubt(original: Original, problem: Problem) -> tuple[str | None, bool]:
    """A warning if the labels speak against the model as it was read, and if it is useless."""
    data, given = problem.data, original.activations
    rows = spaced(problem.split.train, _CHECKED_ROWS)
    x, y = data.x[rows], data.y[rows]

    def error(answers: np.ndarray) -> float:
        loss = float(problem.row_losses(rows, answers).mean())
        return problem.error(np.nan_to_num(loss, nan=np.inf))

    def error_of(outputs: np.ndarray, read: Activations) -> float:
        parted = data.classes and outputs.shape[1] == 1
        return error(_parted(outputs, read) if parted else answers_of(outputs, data.classes))

    def show(value: float) -> str:
        return show_error(value, problem.metric)

    own = error_of(original.teacher(x), given)
    usual = [np.bincount(column).argmax() for column in y.T] if data.classes else y.mean(axis=0)
    constant = error(np.array(usual)[None])
    useless, remedy, subject = own >= constant > 0, "", "The original"
    if original.guessed and (chain := original.chain):
        last = "" if given.output == IDENTITY else f" and a last {given.output}"
        subject = f"Read with {given.hidden}{last}, the original"
        others = {}
        for hidden in USUAL_ACTIVATIONS:
            sums = torch.from_numpy(replace(chain, activations=Activations(hidden)).outputs(x))
            for last in dict.fromkeys([given.output, IDENTITY, "sigmoid", "tanh"]):
                read = Activations(hidden, last)
                others[read] = error_of(activation_module(last)(sums).numpy(), read)
        best = min(others, key=others.__getitem__)
        chance = _FEWEST_ROWS_BETTER / len(rows) if data.classes else 0
        clearly_better = _CLEARLY_BETTER * min(own, constant) - chance
        if others[best] < clearly_better:
            last = "" if best.output == given.output else f" --output-activation {best.output}"
            remedy = f"With --activation {best.hidden}{last} it is {show(others[best])}."
        elif (
            own > _GOOD * constant
            and (refitted := error(_last_refitted(chain, x, y, data))) < clearly_better
        ):
            remedy = (
                f"Fitting only its last layer again gives {show(refitted)}, so it is far worse "
                "than a trained model would be. It may have skips or scaling, which a checkpoint "
                f"does not show: {GIVE_THE_MODULE}."
            )
    if not (useless or remedy):
        return None, False
    check = "Check that the columns are in the order and the scale that it was trained on."
    return (
        f"{subject} {'is useless' if useless else 'does poorly'} on these labels: its "
        f"{problem.metric} is {show(own)}, and a constant's {show(constant)}. {remedy or check}"
    ), useless


def _last_refitted(chain: PlainChain, x: np.ndarray, y: np.ndarray, data: Dataset) -> np.ndarray:
    """The answers for each half of the rows, with the last layer fitted to the other's labels."""
    units = chain.network(torch.float32)[: 2 * chain.shape.depth](torch.tensor(x).float())
    heads = [np.eye(size)[column] for size, column in zip(data.heads, y.T, strict=False)]
    targets = torch.tensor(np.concatenate(heads or [y], axis=1)).float()
    outputs, prior = torch.empty_like(targets), torch.zeros(targets.shape[1], units.shape[1])
    for half in (0, 1):
        layer = least_squares(units[half::2], targets[half::2], prior)
        outputs[1 - half :: 2] = torch.nn.functional.linear(units[1 - half :: 2], *layer)
    return answers_of(outputs.numpy(), data.classes)
