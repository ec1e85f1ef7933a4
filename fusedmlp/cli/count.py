"""`fusedmlp count`: where the parameters of a shape or a checkpoint are."""

import itertools
import os
from typing import Annotated, Any

import typer

from fusedmlp.cli.counting_arguments import SHAPE_SETTINGS, BiasFlag, joined, typed_shape
from fusedmlp.reports.console import JsonFlag, print_json
from fusedmlp.reports.counting import bar, say, show_table
from fusedmlp.shapes.shape import Shape
from fusedmlp.shapes.tally import (
    BYTES_PER_PARAMETER,
    Count,
    Part,
    dense_chain,
    percent,
    tally_shape,
)
from fusedmlp.wording import byte_size, plural

CONTEXT_SETTINGS = SHAPE_SETTINGS
_MOST_ROWS = 40
_LARGEST_ROWS = 15


def count(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SHAPE|CHECKPOINT",
            help="Sizes such as 40-1024-1024-250 or 32-64x16-4; or a safetensors file, "
            "a saved state_dict, or a folder that holds one.",
            show_default=False,
        ),
    ] = None,
    bias: BiasFlag = True,
    as_json: JsonFlag = False,
) -> None:
    """Count the parameters of an MLP or a checkpoint, layer by layer."""
    text = joined(words, "fusedmlp count 40-1024-1024-250")
    if shape := typed_shape(text, bias):
        return _report_shape(shape, as_json)
    _report_checkpoint(text, as_json)


def _report_shape(shape: Shape, as_json: bool) -> None:
    tally = tally_shape(shape)
    if as_json:
        return print_json(_document(tally, shape))
    biases = "" if shape.bias else ", without biases"
    say(f"{shape}: {plural(shape.depth, 'hidden layer')}{biases}", "")
    rows = [(run[0], _label(run), len(run)) for run in _runs(tally)]
    _show_layers(tally, shape, rows, kinds=False)
    _show_totals(tally, shape)


def _report_checkpoint(name: str, as_json: bool) -> None:
    from fusedmlp.counting.checkpoints import count_checkpoint  # a shape need not wait for it
    from fusedmlp.counting.files import SHARD

    checkpoint = count_checkpoint(name)
    tally, chain = checkpoint.count, dense_chain(checkpoint.count)
    if as_json:
        extra = {"buffers": checkpoint.buffers, "section": checkpoint.section}
        return print_json(_document(tally, chain) | extra)
    section = f', under "{checkpoint.section}"' if checkpoint.section else ""
    say(f"{name}{section}" + (f": its dense layers chain as {chain}" if chain else ""), "")
    rows = [(layer, layer.name or "(top level)", 1) for layer in tally.layers]
    _show_layers(tally, chain, rows, kinds=True)
    total = tally.parameters
    if len(kinds := {kind: n for kind, n in tally.breakdown.items() if n}) > 1:
        show_table(
            ["kind", ">parameters", ">share", ""],
            [[k, f"{n:,}", percent(n, total), bar(n, total)] for k, n in kinds.items()],
        )
    _show_totals(tally, chain)
    if tied := sum(layer.tied for layer in tally.layers):
        say(f"Tied: {tied:,} parameters appear again and are counted once")
    if checkpoint.buffers:
        say(f"Left out: {plural(checkpoint.buffers, 'value')} in buffers, such as statistics")
    if (shard := SHARD.fullmatch(os.path.basename(name))) and int(shard["total"]) > 1:
        say("This file is one shard of a model. Give its folder to count them all.")


def _runs(tally: Count) -> list[list[Part]]:
    """Layers in order, with a long run of equal ones together."""
    runs = [list(run) for _, run in itertools.groupby(tally.layers, lambda layer: layer.weight)]
    return [group for run in runs for group in ([run] if len(run) > 3 else [[one] for one in run])]


def _label(run: list[Part]) -> str:
    return run[0].name if len(run) == 1 else f"{run[0].name}-{run[-1].name}"


def _show_layers(
    tally: Count, shape: Shape | None, rows: list[tuple[Part, str, int]], *, kinds: bool
) -> None:
    """Each row is a layer, its label, and how many such layers it stands for."""
    cells = []
    for layer, label, repeats in rows:
        weights = _weights(layer, shape) + (f", {repeats:,} times" if repeats > 1 else "")
        weights += ", tied" if layer.tied else ""
        cells.append((label, layer.kind if kinds else "", weights, layer.parameters * repeats))
    if len(cells) > _MOST_ROWS:
        cells.sort(key=lambda cell: -cell[3])
        rest = cells[_LARGEST_ROWS:]
        label = f"{len(rest):,} more, listed by --json"
        cells[_LARGEST_ROWS:] = [(label, "", "", sum(cell[3] for cell in rest))]
    total = tally.parameters
    show_table(
        [
            "layer",
            *["kind"] * kinds,
            "in × out" if shape else "stored weight",
            ">parameters",
            ">share",
            "",
        ],
        [
            [label, *[kind] * kinds, weights, f"{n:,}", percent(n, total), bar(n, total)]
            for label, kind, weights, n in cells
        ],
    )


def _weights(layer: Part, shape: Shape | None) -> str:
    """An MLP's layers read inputs × outputs, as its shape does; PyTorch stores the transpose."""
    return " × ".join(map(str, layer.weight[::-1] if shape else layer.weight))


def _dominant(tally: Count) -> Part | None:
    products = [layer for layer in tally.layers if layer.kind in ("dense", "convolution")]
    return max(products, key=lambda layer: layer.parameters, default=None)


def _show_totals(tally: Count, shape: Shape | None) -> None:
    total = tally.parameters
    say(f"Total: {plural(total, 'parameter')}")
    if layer := _dominant(tally):
        equals = sum(other.weight == layer.weight for other in tally.layers)
        say(
            f"Dominant product: {_weights(layer, shape)} in layer {layer.name or '(top level)'}, "
            f"{percent(layer.parameters, total)} of the total"
            + (f" (one of {equals:,} such layers)" if equals > 1 else "")
        )
    if shape:
        say(f"Per row: {shape.macs:,} MACs, {shape.flops:,} FLOP")
    sizes = {name: byte_size(total * size) for name, size in BYTES_PER_PARAMETER.items()}
    say(
        f"Memory: {sizes['float32']} in float32, {sizes['float16']} in float16 or bfloat16, "
        f"{sizes['int8']} in int8"
    )


def _document(tally: Count, shape: Shape | None) -> dict[str, Any]:
    total, dominant = tally.parameters, _dominant(tally)
    return {
        "parameters": total,
        "sizes": shape and shape.sizes,
        "macs": shape and shape.macs,
        "flops": shape and shape.flops,
        "bytes": {name: total * size for name, size in BYTES_PER_PARAMETER.items()},
        "breakdown": tally.breakdown,
        "dominant": dominant and dominant.name,
        "layers": [
            {
                "name": layer.name,
                "kind": layer.kind,
                "weight": layer.weight,
                "parameters": layer.parameters,
                "tied": layer.tied,
                "share": layer.parameters / total,
            }
            for layer in tally.layers
        ],
    }
