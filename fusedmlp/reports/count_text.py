"""What `fusedmlp count` prints."""

import os
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from fusedmlp.reports.counting import say, show_shares
from fusedmlp.shapes.shape import Shape
from fusedmlp.shapes.tally import Count, Part, dense_chain, percent, tally_shape
from fusedmlp.wording import byte_size, plural

if TYPE_CHECKING:
    from fusedmlp.counting.checkpoints import Checkpoint

_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}  # of a parameter
_MOST_ROWS = 40
_LARGEST_ROWS = 15
_NUMBER = re.compile(r"([0-9]{1,9})")


def print_shape(shape: Shape) -> None:
    biases = "" if shape.bias else ", without biases"
    say(f"{shape}: {plural(shape.depth, 'hidden layer')}{biases}", "")
    _show_layers(tally := tally_shape(shape), shape, kinds=False)
    _show_totals(tally, shape)


def print_checkpoint(name: str, checkpoint: "Checkpoint") -> None:
    from fusedmlp.counting.files import SHARD

    tally, chain = checkpoint.count, dense_chain(checkpoint.count)
    section = f', under "{checkpoint.section}"' if checkpoint.section else ""
    say(f"{name}{section}" + (f": its dense layers chain as {chain}" if chain else ""), "")
    _show_layers(tally, chain, kinds=True)
    if len(kinds := [([kind], n) for kind, n in tally.breakdown.items() if n]) > 1:
        show_shares(["kind"], kinds)
    _show_totals(tally, chain)
    if tied := sum(layer.tied for layer in tally.layers):
        say(f"Tied: {tied:,} parameters appear again and are counted once")
    if checkpoint.buffers:
        say(f"Left out: {plural(checkpoint.buffers, 'value')} in buffers, such as statistics")
    if (shard := SHARD.fullmatch(os.path.basename(name))) and int(shard["total"]) > 1:
        say("This file is one shard of a model. Give its folder to count them all.")


def _groups(layers: Sequence[Part]) -> list[list[Part]]:
    """Layers that differ only in the numbers of their names go together, if they are many."""
    alike: dict[Part, list[Part]] = {}
    for layer in layers:
        alike.setdefault(replace(layer, name=_NUMBER.sub("0", layer.name)), []).append(layer)
    fewest = 2 if len(layers) > _MOST_ROWS else 4
    firsts = {group[0]: group for group in alike.values() if len(group) >= fewest}
    others = {layer for group in firsts.values() for layer in group[1:]}
    return [firsts.get(layer, [layer]) for layer in layers if layer not in others]


def _label(group: Sequence[Part]) -> str:
    """Such as h.0-11.mlp. Numbers with gaps between them read 2,4..30."""
    pieces = []
    for alike in zip(*(_NUMBER.split(layer.name) for layer in group), strict=True):
        if len(set(alike)) == 1:
            pieces.append(alike[0])
        elif (found := sorted(set(map(int, alike))))[-1] - found[0] < len(found):
            pieces.append(f"{found[0]}-{found[-1]}")
        else:
            pieces.append(f"{found[0]},{found[1]}" + (f"..{found[-1]}" if found[2:] else ""))
    return "".join(pieces) or "(top level)"


def _show_layers(tally: Count, shape: Shape | None, *, kinds: bool) -> None:
    rows = []
    for group in _groups(tally.layers):
        layer, repeats = group[0], f"{len(group):,} times" if group[1:] else ""
        facts = filter(None, [_weights(layer, shape), repeats, "tied" if layer.tied else ""])
        rows.append(([_label(group), layer.kind, ", ".join(facts)], layer.parameters * len(group)))
    if len(rows) > _MOST_ROWS:
        rows.sort(key=lambda row: -row[1])
        rest = rows[_LARGEST_ROWS:]
        label = f"{len(rest):,} more, listed by --json"
        rows[_LARGEST_ROWS:] = [([label, "", ""], sum(n for _, n in rest))]
    headers, step = ["layer", "kind", "in × out" if shape else "stored weight"], 1 if kinds else 2
    show_shares(headers[::step], [(cells[::step], n) for cells, n in rows])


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
    sizes = {name: byte_size(total * size) for name, size in _BYTES.items()}
    say(
        f"Memory: {sizes['float32']} in float32, {sizes['float16']} in float16 or bfloat16, "
        f"{sizes['int8']} in int8"
    )


def count_record(tally: Count, shape: Shape | None) -> dict[str, Any]:
    total, dominant = tally.parameters, _dominant(tally)
    return {
        "parameters": total,
        "sizes": shape and shape.sizes,
        "macs": shape and shape.macs,
        "flops": shape and shape.flops,
        "bytes": {name: total * size for name, size in _BYTES.items()},
        "breakdown": tally.breakdown,
        "dominant": dominant and dominant.name,
        "layers": [asdict(layer) | {"share": layer.parameters / total} for layer in tally.layers],
    }
