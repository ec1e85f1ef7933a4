"""The speed targets, the cases that decide them, and how records are held against them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from bench.journal import STARTED
from fusedmlp.latency.cases import Case, case_of
from fusedmlp.latency.records import FIRST_ORDER_MODES, Result
from fusedmlp.latency.sweeps import Sweeps, grid_cases, real_cases, residual_shape
from fusedmlp.shapes.family import uniform

_DEEP, _WIDE, _PAPER = uniform(32, 64, 16, 4), uniform(32, 128, 8, 4), uniform(64, 64, 11, 64)
DEEP_INFERENCE = Case(_DEEP, 2**20, "float16", sweep="targets")
DEEP_TRAINING = replace(DEEP_INFERENCE, mode="training")
DEEP_FLOAT32 = replace(DEEP_INFERENCE, dtype="float32")
WIDE_INFERENCE = replace(DEEP_INFERENCE, shape=_WIDE)
PAPER_INFERENCE = replace(DEEP_INFERENCE, shape=_PAPER, rows=2**17)
PAPER_TRAINING = replace(PAPER_INFERENCE, mode="training")
DEEP_FLOAT32_TRAINING = replace(DEEP_FLOAT32, mode="training")
NERF_INFERENCE = Case(uniform(63, 256, 8, 4), 65_536, sweep="targets")
NERF_TRAINING = replace(NERF_INFERENCE, mode="training")
DEEPSDF_INFERENCE = Case(uniform(259, 512, 8, 1), 65_536, sweep="targets")
DEEPSDF_TRAINING = replace(DEEPSDF_INFERENCE, mode="training")
NERFACTO = replace(
    DEEP_TRAINING,
    shape=uniform(63, 64, 2, 3),
    rows=196_608,
    output_activation="sigmoid",
    autocast=True,
)
GRID = replace(grid_cases("float16", "training")[0], sweep="targets")
BURGERS = Case(uniform(2, 20, 8, 1), 2_780, mode="pinn", activation="tanh", sweep="targets")
NEUS = Case(uniform(39, 256, 8, 257), 65_536, "float32", "eikonal", "softplus", sweep="targets")
RESIDUAL_INFERENCE = Case(
    residual_shape(32, 128, 8, 4), 2**18, "bfloat16", sweep="targets", block="residual"
)
RESIDUAL_TRAINING = replace(RESIDUAL_INFERENCE, mode="training")
DROPOUT = Case(uniform(32, 128, 4, 10), 4_096, mode="training", sweep="targets", dropout=0.1)
ENSEMBLE = Case(uniform(23, 200, 4, 36), 256, mode="training", sweep="targets", members=7)
# Those whose targets name another opponent than eager come first, as compilers are slow to race.
LARGE_BATCHES = (
    DEEP_INFERENCE,
    DEEP_TRAINING,
    RESIDUAL_INFERENCE,
    RESIDUAL_TRAINING,
    NERFACTO,
    GRID,
    DEEP_FLOAT32,
    DEEP_FLOAT32_TRAINING,
    NERF_INFERENCE,
    NERF_TRAINING,
    DEEPSDF_INFERENCE,
    DEEPSDF_TRAINING,
    WIDE_INFERENCE,
    PAPER_INFERENCE,
    PAPER_TRAINING,
)
DERIVATIVES = (BURGERS, NEUS)
SMALL_BATCHES = tuple(replace(DEEP_INFERENCE, rows=rows) for rows in (1, 16, 256))
REAL = tuple(
    case
    for dtype in ("float16", "float32")
    for mode in FIRST_ORDER_MODES
    for case in real_cases(dtype, mode)
)
HOST_DEEP = Case(_DEEP, 1, sweep="host")
HOST_SHALLOW = Case(uniform(4, 64, 2, 2), 1, sweep="host")
HOST_TRAINING = Case(NERFACTO.shape, 2, mode="training", sweep="host")
HOST_BURGERS = replace(BURGERS, rows=2, sweep="host")
HOST_ONLY = "fused-host"
COMPILED_HOST_ONLY = "fusedmlp.compile-host"

_COMPILED = ("compile", "compile-autotune")
_RESIDUAL = "8 residual blocks of width 128, 2^18 rows, bfloat16"
_NERFACTO = f"nerfacto's {NERFACTO.shape}, 196,608 rows, training under autocast"
_GRID = f"nerfacto's hash grid with {GRID.shape}, 196,608 points, training"


@dataclass(frozen=True)
class Target:
    """A figure of one implementation that must reach a bound in every one of the cases."""

    subject: str
    goal: str
    cases: tuple[Case, ...]
    bound: float
    implementation: str = "fused"
    opponents: tuple[str, ...] = ()  # the figure is the speed-up over the fastest of these,
    field: str = "median_us"  # or without opponents, this field of the result
    form: str = "{:.2f}×"
    at_most: bool = False


def _speed_up(
    subject: str, cases: Iterable[Case], bound: float, opponents: tuple[str, ...] = ("eager",)
) -> Target:
    name = "the best torch.compile" if opponents == _COMPILED else "eager"
    return Target(subject, f"{bound:g}× {name}", tuple(cases), bound, opponents=opponents)


def _replay(case: Case, microseconds: int) -> Target:
    return Target(
        f"{_PAPER}, 2^17 rows, {case.mode}",
        f"{microseconds} µs of device time in graph replay",
        (case,),
        microseconds,
        "fused-graph",
        field="device_us",
        form="{:.1f} µs",
        at_most=True,
    )


def _host(case: Case, share: str, bound: float) -> Target:
    what = f"{case.rows} rows, {case.mode}" if case.training else "1 row"
    subject = f"{case.shape}, {what}, float32, host time without the launch"
    goal = f"{share} of eager's CPU call, so {bound}× as fast"
    return Target(subject, goal, (case,), bound, HOST_ONLY, ("eager",))


HOST_TARGETS = (
    _host(HOST_DEEP, "a fifth", 5),
    _host(HOST_SHALLOW, "half", 2),
    Target(
        "Both of these through fusedmlp.compile",
        "at most 3× the fused Sequential's host time, so 0.33× as fast",
        (HOST_DEEP, HOST_SHALLOW),
        1 / 3,
        COMPILED_HOST_ONLY,
        (HOST_ONLY,),
    ),
    _host(HOST_TRAINING, "two thirds", 1.5),
    _host(HOST_BURGERS, "a third", 3),
)
GPU_TARGETS = (
    _speed_up(f"{_DEEP}, 2^20 rows, inference", [DEEP_INFERENCE], 8),
    _speed_up(f"{_DEEP}, 2^20 rows, inference", [DEEP_INFERENCE], 3, _COMPILED),
    Target(
        f"{_WIDE}, 2^20 rows, inference",
        "half the measured matrix rate",
        (WIDE_INFERENCE,),
        0.5,
        field="matrix_share",
        form="{:.1%}",
    ),
    _speed_up(f"{_DEEP}, 2^20 rows, training", [DEEP_TRAINING], 4),
    _speed_up(f"{_DEEP}, 2^20 rows, training", [DEEP_TRAINING], 2, _COMPILED),
    _replay(PAPER_INFERENCE, 30),
    _replay(PAPER_TRAINING, 150),
    _speed_up(f"{_DEEP}, 1 to 256 rows, wall time", SMALL_BATCHES, 5),
    Target(
        f"{_DEEP}, 1 to 256 rows, wall time, frozen",
        "2× eager in a CUDA graph",
        SMALL_BATCHES,
        2,
        "frozen",
        ("eager-graph",),
    ),
    _speed_up(f"{_DEEP}, 2^20 rows, inference, full float32", [DEEP_FLOAT32], 6),
    _speed_up(f"{_DEEP}, 2^20 rows, training, full float32", [DEEP_FLOAT32_TRAINING], 5),
    _speed_up(f"{NERF_INFERENCE.shape}, 65,536 rows, inference, full float32", [NERF_INFERENCE], 3),
    _speed_up(f"{NERF_TRAINING.shape}, 65,536 rows, training, full float32", [NERF_TRAINING], 3),
    _speed_up(
        f"{DEEPSDF_TRAINING.shape}, 65,536 rows, both modes, full float32",
        [DEEPSDF_INFERENCE, DEEPSDF_TRAINING],
        3,
    ),
    _speed_up(_NERFACTO, [NERFACTO], 3),
    Target(_NERFACTO, "level with tiny-cuda-nn's JIT", (NERFACTO,), 1, opponents=("tiny-cuda-nn",)),
    _speed_up(_GRID, [GRID], 10),
    Target(_GRID, "level with tiny-cuda-nn's JIT", (GRID,), 1, opponents=("tiny-cuda-nn",)),
    _speed_up(f"{BURGERS.shape}, 2,780 points, Burgers' equation, full float32", [BURGERS], 5),
    _speed_up(f"NeuS's {NEUS.shape}, 65,536 points, eikonal loss, full float32", [NEUS], 3),
    _speed_up(f"{_RESIDUAL}, inference", [RESIDUAL_INFERENCE], 3, _COMPILED),
    _speed_up(f"{_RESIDUAL}, training", [RESIDUAL_TRAINING], 1.5, _COMPILED),
    _speed_up(f"{DROPOUT.shape} with dropout, 4,096 rows, training, full float32", [DROPOUT], 3),
    _speed_up(f"7 members of {ENSEMBLE.shape}, 256 rows, training, full float32", [ENSEMBLE], 3),
    _speed_up("Every real network, float32 and float16, both modes", REAL, 0.95),
)


@dataclass(frozen=True)
class Outcome:
    measured: str
    met: bool | None  # None until it can be told


def judge(target: Target, results: Iterable[Result]) -> Outcome:
    """By the worst figure among the target's cases."""
    found = {(case_of(result), result.implementation): result for result in results}
    found = {key: result for key, result in found.items() if result.error != STARTED}
    cases = target.cases
    figures = []
    for case in cases:
        own = found.get((case, target.implementation))
        if own and own.error:
            return Outcome(f"{case.shape}: {own.error}", False)
        figure = getattr(own, target.field, None)
        rivals = [getattr(found.get((case, name)), target.field, None) for name in target.opponents]
        # With one opponent missing, "the best" of the others would flatter.
        if figure is not None and all(rivals):
            figures.append(min(filter(None, rivals)) / figure if rivals else figure)
    if not figures:
        return Outcome("not measured", None)
    worst = max(figures) if target.at_most else min(figures)
    met = worst <= target.bound if target.at_most else worst >= target.bound
    text = target.form.format(worst)
    if len(figures) < len(cases):
        text += f" (worst of the {len(figures)} measured, out of {len(cases)})"
        return Outcome(text, None if met else False)
    return Outcome(text + f" (worst of {len(cases)})" * (len(cases) > 1), met)


def markdown_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(c.replace('|', '/') for c in line)} |" for line in lines)


def targets_table(outcomes: Iterable[tuple[Target, Outcome]]) -> str:
    words = {True: "met", False: "**missed**", None: ""}
    return markdown_table(
        ["Case", "Target", "Measured", ""],
        [[t.subject, t.goal, outcome.measured, words[outcome.met]] for t, outcome in outcomes],
    )


def default_cases(dtype: str, rows: Sequence[int]) -> list[Case]:
    """Inference in every generated sweep, with widths exact and rounded for tensor cores."""
    shapes, _ = Sweeps(round_to=16).shapes(("parameters", "depth", "width"))
    return [Case(shape, count, dtype, sweep=sweep) for sweep, shape in shapes for count in rows]
