"""The record, the tables and the plot of `fusedmlp transformer --train`."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from fusedmlp.latency.records import Environment
from fusedmlp.reports.bench_plot import finish
from fusedmlp.reports.counting import say, show_table
from fusedmlp.shapes.tally import percent

Record = dict[str, Any]
_HEADING = (
    "Held-out loss on {text}, in nats a token",
    "Training: {steps:,} steps, each of {sequences} sequences of {context} tokens.",
    "{train_tokens:,} tokens to train on and {held_out_tokens:,} scored, of which "
    "{unknown_share:.0%} are outside the {known_words:,} commonest words and marks.",
    "Guessing by frequency gives {frequency_loss:.3f}.",
)
_MANY_PASSES = 10  # over the training text; from about there, models learn it by heart


def loss_record(losses: Sequence[float]) -> Record:
    """Of the seeds that have finished. If one diverged, the shape has no loss."""
    sound = bool(losses) and all(map(math.isfinite, losses))
    return {
        "held_out_loss": statistics.mean(losses) if sound else None,
        "loss_spread": max(losses) - min(losses) if sound and losses[1:] else None,
        "losses": [loss if math.isfinite(loss) else None for loss in losses],
    }


def print_losses(document: Record) -> None:
    trained = document["trained"]
    say("", *(line.format(**trained) for line in _HEADING))
    for title, shapes in _comparisons(document):
        say("", title, "")
        headers = ["L × d", ">layers", ">embedding", ">its share", ">total", ">loss", ">spread"]
        show_table(headers, map(_row, shapes))
        say(*_verdict(shapes, trained["frequency_loss"]))
    say("", "The loss is the mean of two seeds, and the spread is their difference.")
    passes = trained["steps"] * trained["sequences"] * trained["context"] / trained["train_tokens"]
    if passes > _MANY_PASSES:
        say(f"Warning: that is {passes:,.0f} passes over the text, so the models may overfit it.")
    if not _comparisons(document)[0][1][0]["positions"]:
        say("Rotary positions are not built: only the causal mask tells these models the order.")
    if not trained["complete"]:
        say("The run was cut short: a shape without a spread has had one seed, or none.")


def _comparisons(document: Record) -> list[tuple[str, list[Record]]]:
    if "shapes" not in document:
        return [(document["name"], [document])]
    titles = {"shapes": "Equal non-embedding parameters", "equal_total": "Equal total parameters"}
    return [(title, document[key]) for key, title in titles.items()]


def _name(shape: Record) -> str:
    return f"{shape['layers']} × {shape['width']}"


def _row(shape: Record) -> list[str]:
    total, embedding = shape["parameters"], shape["embedding"]
    scores = [
        "-" if shape[k] is None else f"{shape[k]:.3f}" for k in ("held_out_loss", "loss_spread")
    ]
    if None in shape["losses"]:
        scores[0] = "diverged"
    sizes = [f"{total - embedding:,}", f"{embedding:,}", percent(embedding, total), f"{total:,}"]
    return [_name(shape), *sizes, *scores]


def _verdict(shapes: Sequence[Record], frequency_loss: float) -> Iterator[str]:
    scored = [shape for shape in shapes if shape["held_out_loss"] is not None]
    ranked = sorted(scored, key=lambda shape: shape["held_out_loss"])
    if ranked and ranked[0]["held_out_loss"] >= frequency_loss:
        yield "No model beats guessing by frequency, so these losses say nothing about shape."
    elif ranked[1:]:
        best, worst = ranked[0], ranked[-1]
        # Two seeds often agree by chance, so the largest spread stands for all.
        noise = max(shape["loss_spread"] or 0 for shape in ranked)
        level = [s for s in ranked[1:] if s["held_out_loss"] - best["held_out_loss"] <= noise]
        text = f"Lowest loss: {_name(best)}"
        if level:
            text += f", within the largest spread of {', '.join(map(_name, level))}"
        if worst not in level:
            text += (
                f"; {_name(worst)} is {worst['held_out_loss'] - best['held_out_loss']:.3f} higher"
            )
        yield text + "."


def draw(document: Record) -> bytes:
    """A row for each comparison: the loss against depth, and where the parameters are."""
    comparisons, trained = _comparisons(document), document["trained"]
    figure = Figure(figsize=(10, 0.8 + 3.3 * len(comparisons)), layout="constrained")
    panels = figure.subplots(len(comparisons), 2, squeeze=False, sharey="col")
    for (title, shapes), (left, right) in zip(comparisons, panels, strict=True):
        places = range(len(shapes))
        losses = [math.nan if s["held_out_loss"] is None else s["held_out_loss"] for s in shapes]
        halves = [(shape["loss_spread"] or 0) / 2 for shape in shapes]
        left.errorbar(places, losses, halves, marker="o", capsize=3, color="k", label="two seeds")
        left.axhline(trained["frequency_loss"], ls="--", color="grey", label="guess by frequency")
        left.set_ylabel("held-out loss, nats a token")
        layers = [shape["parameters"] - shape["embedding"] for shape in shapes]
        embeddings = [shape["embedding"] for shape in shapes]
        right.bar(places, layers, color="#0072B2", label="layers")
        right.bar(places, embeddings, bottom=layers, color="#E69F00", label="embedding")
        right.set_ylabel("parameters")
        right.yaxis.set_major_formatter(EngFormatter(sep=""))
        for axes in (left, right):
            axes.set_title(title, fontsize="medium", parse_math=False)
            axes.set_xticks(places, [f"{shape['layers']}\n{shape['width']}" for shape in shapes])
            axes.set_xlabel("depth (above) and width (below)")
    return finish(figure, Environment(**trained["environment"]))
