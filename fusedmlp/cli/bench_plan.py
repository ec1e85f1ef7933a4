"""From the options of `fusedmlp bench` to the cases that it times."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from fusedmlp.cli.counting_arguments import shape_or_checkpoint
from fusedmlp.errors import InputError
from fusedmlp.latency import sweeps
from fusedmlp.latency.cases import Case
from fusedmlp.latency.records import BLOCKS, MODES
from fusedmlp.latency.residual import DEFAULT_BLOCKS, blocks_of, residual_family, residual_shape
from fusedmlp.shapes.family import DEFAULT_DEPTHS, equal_parameter_family
from fusedmlp.shapes.parsing import parse_count, parse_counts
from fusedmlp.shapes.shape import MAX_DEPTH, Shape, whole_number

_DEFAULT_MIN_WIDTH = 16
# The options that each sweep reads. One that no chosen sweep reads is a mistake, not a default.
_READS = {
    "parameters": {"params", "inputs", "outputs", "depths", "min_width", "round_to"},
    "depth": {"inputs", "outputs", "depths", "fixed_width"},
    "width": {"inputs", "outputs", "widths", "fixed_depth"},
    "real": set(),
}


@dataclass(frozen=True)
class Request:
    """The options as they were typed; None where one was left out."""

    shapes: Sequence[str] | None = None
    sweep: Sequence[str] | None = None
    params: str | None = None
    inputs: str | None = None
    outputs: str | None = None
    depths: str | None = None
    min_width: str | None = None
    round_to: str | None = None
    fixed_width: str | None = None
    fixed_depth: str | None = None
    widths: str | None = None
    rows: str | None = None
    mode: str | None = None
    activation: str | None = None
    block: str | None = None


@dataclass(frozen=True)
class Plan:
    shapes: tuple[tuple[str, Shape], ...]  # each with its sweep
    real: bool
    rows: tuple[int, ...] | None
    mode: str
    activation: str
    block: str
    notes: tuple[str, ...]

    def cases(self, device_type: str, dtype: str) -> list[Case]:
        rows = self.rows or sweeps.DEFAULT_ROWS[device_type]
        cases = [
            Case(shape, count, dtype, self.mode, self.activation, sweep=sweep, block=self.block)
            for sweep, shape in self.shapes
            for count in rows
        ]
        return cases + (sweeps.real_cases(dtype, self.mode, self.rows) if self.real else [])


def plan_cases(request: Request) -> Plan:
    shapes = [("shapes", shape_or_checkpoint(text)) for text in request.shapes or ()]
    chosen = _chosen_sweeps(request)
    mode = _choice("inference" if request.mode is None else request.mode, MODES, "mode")
    inputs = _count(request.inputs, "input count", sweeps.DEFAULT_INPUTS)
    outputs = _count(request.outputs, "output count", sweeps.DEFAULT_OUTPUTS)
    block = _choice("plain" if request.block is None else request.block, BLOCKS, "block")
    residual = block == "residual"
    if residual and "real" in chosen:
        raise InputError("--block residual does not go with --sweep real, whose networks are fixed")
    for _, shape in shapes if residual else ():
        blocks_of(shape)  # or it raises
    uniform = residual_shape if residual else sweeps.uniform
    usual_depths = DEFAULT_BLOCKS if residual else DEFAULT_DEPTHS
    depths = [_depth(depth) for depth in _counts(request.depths, "depths", usual_depths)]
    notes: list[str] = []
    if "parameters" in chosen:
        family, notes = _equal_parameters(request, inputs, outputs, depths, residual)
        shapes += family
    if "depth" in chosen:
        width = _count(request.fixed_width, "fixed width", sweeps.DEFAULT_FIXED_WIDTH)
        shapes += [("depth", uniform(inputs, width, depth, outputs)) for depth in depths]
    if "width" in chosen:
        depth = _depth(_count(request.fixed_depth, "fixed depth", sweeps.DEFAULT_FIXED_DEPTH))
        widths = _counts(request.widths, "widths", sweeps.DEFAULT_WIDTHS)
        shapes += [("width", uniform(inputs, width, depth, outputs)) for width in widths]
    rows = tuple(_counts(request.rows, "row counts", ())) or None
    if request.activation is not None and not shapes:
        raise InputError("--activation would have no effect: real networks have their own")
    activation = _activation(request.activation, sweeps.DEFAULT_ACTIVATIONS.get(mode, "relu"))
    unique = tuple(dict.fromkeys(shapes))
    return Plan(unique, "real" in chosen, rows, mode, activation, block, tuple(notes))


def _activation(text: str | None, default: str) -> str:
    if text is None:
        return default
    from fusedmlp.execution.activations import MODULES  # only now, since it imports torch

    spellings = {name.replace("_", ""): name for name in MODULES}
    return _choice(spellings.get(text.strip().lower(), text), tuple(MODULES), "activation")


def _chosen_sweeps(request: Request) -> set[str]:
    names = [name for text in request.sweep or () for name in text.split(",")]
    chosen = {_choice(name, tuple(_READS), "sweep") for name in names}
    if not chosen and not request.shapes:
        chosen = {"parameters"}
    for option in fields(request):
        readers = [sweep for sweep, read in _READS.items() if option.name in read]
        if readers and getattr(request, option.name) is not None and chosen.isdisjoint(readers):
            raise InputError(
                f"--{option.name.replace('_', '-')} would have no effect: "
                f"it belongs to --sweep {' or '.join(readers)}; add that, or leave it out"
            )
    return chosen


def _equal_parameters(
    request: Request, inputs: int, outputs: int, depths: Sequence[int], residual: bool
) -> tuple[list[tuple[str, Shape]], list[str]]:
    budget = _count(request.params, "parameter budget", sweeps.DEFAULT_BUDGET)
    min_width = _count(request.min_width, "minimum width", _DEFAULT_MIN_WIDTH)
    multiples = {"parameters": 1}
    if request.round_to is not None:
        multiples["rounded"] = parse_count(request.round_to, "width multiple")
    shapes = []
    left_out: dict[int, str] = {}
    for sweep, multiple in multiples.items():
        family = (residual_family if residual else equal_parameter_family)(
            budget, inputs, outputs, depths, min_width=min_width, multiple=multiple
        )
        shapes += [(sweep, shape) for shape in family.shapes]
        for rejected in family.rejected:
            left_out.setdefault(rejected.depth, rejected.reason)
    return shapes, [f"Depth {depth} is left out: {why}." for depth, why in sorted(left_out.items())]


def _choice(text: str, names: Sequence[str], what: str) -> str:
    name = text.strip().lower()
    if name not in names:
        raise InputError(f"unknown {what} {text!r:.40}: use {', '.join(names[:-1])} or {names[-1]}")
    return name


def _count(text: str | None, what: str, default: int) -> int:
    return default if text is None else parse_count(text, what)


def _counts(text: str | None, what: str, default: Sequence[int]) -> list[int]:
    return sorted(set(default if text is None else parse_counts(text, what)))


def _depth(depth: int) -> int:
    return whole_number(depth, "a depth", most=MAX_DEPTH)
