"""`fusedmlp bench`: time shapes fused and eager, save the records, and say what they show."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fusedmlp.cli.bench_plan import plan_cases
from fusedmlp.cli.run_options import DEVICE, DTYPE, argument, flag, option, texts, with_options
from fusedmlp.errors import InputError
from fusedmlp.files import prepare_folder, write_new
from fusedmlp.latency.cases import DEFAULT_SECONDS
from fusedmlp.latency.records import Run, as_document, read_run
from fusedmlp.reports.bench_table import first_failure, print_heading, print_results
from fusedmlp.reports.bench_verdict import print_verdict
from fusedmlp.reports.console import JsonFlag, console, print_json, warn
from fusedmlp.reports.progress import progress_bars

_SHAPES = (
    "Shapes such as 32-64x16-4, or checkpoints. With --sweep, the first gives the sweep its "
    "inputs, outputs and size."
)
_SWEEP = (
    "parameters: wide against deep at one budget. depth, width: one grows, the other is fixed. "
    "real: the networks of public projects. grid: a hash grid with its network. May be repeated."
)
_ROUND_TO = "Also time each width rounded down to a multiple of this. Tensor cores like 16."
_ACTIVATION = "After each hidden layer, such as tanh or gelu. A checkpoint does not record it."
_BLOCK = "plain, or residual: blocks of a LayerNorm, two layers and a skip. Depths count blocks."
_MODE = (
    "inference. training: forward and backward. eikonal, pinn: training with a loss on the "
    "network's first or second derivatives."
)
_BASELINES = (
    "Also time CUDA graphs, freeze, torch.compile and tiny-cuda-nn, and measure the device's "
    "ceilings. Compiling can take minutes for each shape and row count."
)
_SECONDS = option("Measurement", "S", "Time to spend on each result.", str(DEFAULT_SECONDS))
_OUT = option("Output", "FOLDER", "The folder for the records and the plot.")
_REDRAW = option("Output", "FILE", "Measure nothing: show and plot saved records.")
_CASES = {
    "sweep": (Annotated[list[str] | None, option("Shapes", "NAME", _SWEEP, "parameters")], None),
    **texts(
        "Shapes",
        params=("N", "The parameter budget.", "20k"),
        inputs=("N", "Input features.", "2"),
        outputs=("N", "Output features.", "1"),
        depths=("LIST", "Numbers of hidden layers.", "1,2,4,8,16,32,64"),
        min_width=("N", "Leave out depths that the budget makes narrower.", "16"),
        round_to=("N", _ROUND_TO),
        fixed_width=("N", "The width in --sweep depth.", "64"),
        fixed_depth=("N", "The depth in --sweep width.", "4"),
        widths=("LIST", "The widths in --sweep width.", "16,32,64,128,256"),
        activation=("NAME", _ACTIVATION, "relu; softplus for eikonal, tanh for pinn"),
        block=("NAME", _BLOCK, "plain"),
    ),
    **texts("Measurement", rows=("LIST", "Rows per call.", "1,256,8192, and 262144 on a GPU")),
    **texts("Measurement", mode=("NAME", _MODE, "inference"), dtype=DTYPE, device=DEVICE),
}


@with_options(_CASES)
def bench(
    shapes: Annotated[list[str] | None, argument("[SHAPE|CHECKPOINT]...", _SHAPES)] = None,
    baselines: Annotated[bool, flag("Measurement", "--baselines", _BASELINES)] = False,
    seconds: Annotated[float | None, _SECONDS] = None,
    out: Annotated[Path, _OUT] = Path("results"),
    redraw: Annotated[Path | None, _REDRAW] = None,
    json: JsonFlag = False,
    **cases: Any,
) -> None:
    """Compare the latency of wide-shallow and deep-narrow MLPs, fused and eager."""
    typed = {k: v for k, v in {**cases, "shapes": shapes}.items() if v is not None}
    if redraw is not None:
        if baselines or typed or seconds is not None:
            raise InputError("--redraw shows saved records, so it takes only --out and --json")
        run = read_run(redraw)
        prepare_folder(out)
        if not json:
            print_heading(run.environment)
        return _report(run, out / redraw.name, json)
    seconds = DEFAULT_SECONDS if seconds is None else seconds
    if not 0 < seconds <= 600:
        raise InputError(f"--seconds must be above 0 and at most 600, not {seconds:g}")
    cases_for, notes = plan_cases(typed)

    # Only now: a mistake above should not have to wait for torch to load.
    from fusedmlp.latency import environment
    from fusedmlp.latency.measure import run_benchmark

    name = environment.dtype_name(environment.resolve_dtype(cases["dtype"] or "float32"))
    where = environment.resolve_device(cases["device"])
    prepare_folder(out)
    run = Run(environment=environment.describe_environment(where), results=(), complete=False)
    if not json:
        print_heading(run.environment)
    for note in notes:
        console(stderr=json).print(note, soft_wrap=True)
    records = write_new(out / f"bench-{run.created[:19].replace(':', '')}.json", b"")
    try:
        with progress_bars(log_lines=5) as progress:
            planned = cases_for(where.type, name)
            run = run_benchmark(run, planned, where, baselines, seconds, records, progress)
    except BaseException:
        if records.stat().st_size:
            warn(f"The results so far are in {records}")
        else:
            records.unlink()
        raise
    _report(run, records, json, saved=True)
    if failure := first_failure(run):
        warn(f"error: {failure}")
        raise typer.Exit(1)


def _report(run: Run, records: Path, json: bool, *, saved: bool = False) -> None:
    from fusedmlp.reports.bench_plot import draw

    if json:
        print_json(as_document(run))
    else:
        print_results(run)
        print_verdict(run)
    screen = console(stderr=json)
    if saved:
        screen.print(f"Records: {records}", soft_wrap=True)
    if picture := draw(run):
        screen.print(f"Plot:    {write_new(records.with_suffix('.png'), picture)}", soft_wrap=True)
