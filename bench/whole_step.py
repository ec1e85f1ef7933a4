"""Every launch of one step, with its grid, its arguments and what it moves through memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.launch import Launch
from fusedmlp.kernels.planning.buffers import segmented, training_layout
from fusedmlp.kernels.planning.devices import absent
from fusedmlp.kernels.planning.layerwise import BLOCK, blocks
from fusedmlp.kernels.planning.tilings import Configuration

# An H100, with rows that fill every tile and give each program of a launch as many.
MULTIPROCESSORS = 132
ROWS = 2048 * MULTIPROCESSORS


class Launched(NamedTuple):
    launch: Launch
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]
    bytes_per_row: int


def launched(
    call: Call, configurations: Sequence[Configuration], architecture: int
) -> list[Launched]:
    """With a configuration for each order from 0 on. In the order of the programs' `launches`."""
    from fusedmlp.kernels.derivative_program import program_of

    device, found = replace(absent(architecture), multiprocessors=MULTIPROCESSORS), []

    def note(own: Call, launch: Launch, x: int, y: int, z: int, _: int, *given: Any) -> None:
        arguments = given[: len(launch.signature)]
        size = _bytes_per_row(segmented(own, device), launch, x, arguments)
        found.append(Launched(launch, (x, y, z), arguments, size))

    programs: list[Any] = []
    for order, configuration in enumerate(configurations):
        programs.append(program_of(replace(call, order=order), configuration, device))
        programs[-1].load()
        for launch in programs[-1].launches:
            launch._run = partial(note, programs[-1].call, launch)
    _step(call, programs)
    order_of = [id(launch) for program in programs for launch in program.launches]
    return sorted(found, key=lambda each: order_of.index(id(each.launch)))


def _step(call: Call, programs: Sequence[Any]) -> None:
    """What autograd asks of the programs for the benchmark's losses."""
    last, sizes = programs[-1], call.chain.sizes
    # The derivative kernel stores nothing at the address 0, which is that of every meta tensor.
    pulls = call.order and not last.configuration.forward.layerwise
    empty = partial(torch.empty, device="cpu" if pulls else "meta")
    x, dy = empty(ROWS, sizes[0], dtype=call.input_dtype), empty(ROWS, sizes[-1], dtype=call.dtype)
    parameters = [
        torch.empty(slot.shape, dtype=call.parameter_dtype) for slot in call.chain.parameters
    ]
    saved = programs[0].forward(x, parameters)[1]
    if pulls:
        for order in range(call.order):
            programs[1].pull((x, dy, *[x] * order), parameters, (True, *[False] * (order + 2)))
        for order in range(call.order, -1, -1):
            asked = (False, *[False] * (order + 1), True)
            programs[max(order, 1)].pull((x, dy, *[x] * order), parameters, asked)
    elif call.order:
        kept = last.gradient(x, parameters, saved, dy)[1]
        bends = last.tangent((x, dy, x), parameters, saved, kept, True)[1]
        last.finish((x, dy), parameters, saved, bends, True)
    elif call.training:
        last.backward(x, parameters, saved, dy)


def _bytes_per_row(call: Call, launch: Launch, across: int, arguments: Sequence[Any]) -> int:
    """Of the buffers that grow with the rows, each once. The L2 cache is taken to hold the rest."""
    name, sizes = launch.name.removesuffix(" kernel"), call.chain.sizes
    spec: Any = next(iter(launch.constants), None)
    if name in ("forward", "resident", "streamed forward"):
        own = training_layout(call).boundaries if call.training else ()
        saved = sum(each.saved_columns for each in own) * call.dtype.itemsize
        return saved + sizes[0] * call.input_dtype.itemsize + sizes[-1] * call.output_dtype.itemsize
    if name.startswith("layer"):
        return sum(_of_layer(call, launch, arguments))
    columns = 0
    if name == "backward":
        for loop, outside in zip(spec.loops, spec.reversed, strict=True):
            for each in filter(lambda each: each.on_chip or each.passes, loop.body):
                gradients = each.read_columns + each.passes * each.head.stride
                columns += loop.iterations * max(each.head.saved_columns, each.head.width)
                columns += gradients * (1 if outside else loop.iterations)
    elif name == "weight gradient":
        columns = across // spec.linears[0].blocks * (spec.head.width + spec.read_columns)
    elif name == "derivative":
        inputs, _, d_inputs, d_upstream = arguments[:4]
        columns = sizes[0] * (len(inputs) + sum(map(bool, d_inputs)))
        columns += sizes[-1] * (1 + bool(d_upstream))
    elif name.startswith("streamed"):
        columns = sizes[0] * (1 + ("input" in name)) + sizes[-1]
    elif name == "output gradient":
        columns = 3 * sizes[-1]
    elif name.startswith("steps"):
        columns = spec.boundary.width * (2 + ("backward" in name) + spec.adds + spec.sets_aside)
    return columns * call.dtype.itemsize


def _of_layer(call: Call, launch: Launch, arguments: Sequence[Any]) -> Iterator[int]:
    spec, meta = launch.constants

    def size(form: str, width: int) -> int:
        if form != "operand":
            return width * call.dtype.itemsize
        return int(
            blocks(width) * (BLOCK * 2 * meta.planes + 4 if meta.scaled else size("", BLOCK))
        )

    if "weight" in launch.name:
        yield from (size(spec.source, arguments[5]), size("operand", arguments[6]))
        return
    terms, width = arguments[-3:-1]
    yield from (size(spec.source, terms), size(spec.sink, width))
    if spec.masked:
        yield size("", width)
    if spec.slope and spec.signed:  # one plane shows where ReLU is shut
        yield 2 * width
    elif spec.saves or (spec.slope and spec.activation != "identity"):
        yield size("", width) * (1 + bool(spec.curvature) + (spec.curvature == "scale"))
