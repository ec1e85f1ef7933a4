"""`fusedmlp bench`: time shapes fused and eager, save the records, and say what they show."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fusedmlp.cli.bench_plan import plan_cases
from fusedmlp.cli.run_options import flag, option
from fusedmlp.cli.select_progress import progress_bars
from fusedmlp.errors import InputError
from fusedmlp.files import prepare_folder, write_new
from fusedmlp.latency.cases import DEFAULT_SECONDS
from fusedmlp.latency.records import Run, as_document, read_run
from fusedmlp.reports.bench_table import first_failure, print_heading, print_results
from fusedmlp.reports.bench_verdict import print_verdict
from fusedmlp.reports.console import JsonFlag, console, print_json, warn

_shape, _measurement = partial(option, "Shapes"), partial(option, "Measurement")
_SWEEP = (
    "parameters: wide against deep at one budget. depth, width: one grows, the other is fixed. "
    "real: the networks of public projects. May be repeated."
)
_ROUND_TO = "Also time each width rounded down to a multiple of this. Tensor cores like 16."
_ACTIVATION = (
    "After each hidden layer: relu, tanh, gelu and so on. A checkpoint does not record it."
)
_BLOCK = "plain, or residual: blocks of a LayerNorm, two layers and a skip. Depths count blocks."
_MODE = (
    "inference. training: forward and backward. eikonal, pinn: training with a loss on the "
    "network's first or second derivatives."
)
_BASELINES = (
    "Also time CUDA graphs, freeze, torch.compile and tiny-cuda-nn, and measure the device's "
    "ceilings. Compiling can take minutes for each shape and row count."
)


def bench(
    shapes: Annotated[
        list[str] | None,
        typer.Argument(
            help="Shapes such as 32-64x16-4, or checkpoints. With --sweep, the first gives the "
            "sweep its inputs, outputs and size.",
            metavar="[SHAPE|CHECKPOINT]...",
        ),
    ] = None,
    sweep: Annotated[list[str] | None, _shape("NAME", _SWEEP, "parameters")] = None,
    params: Annotated[str | None, _shape("N", "The parameter budget.", "20k")] = None,
    inputs: Annotated[str | None, _shape("N", "Input features.", "2")] = None,
    outputs: Annotated[str | None, _shape("N", "Output features.", "1")] = None,
    depths: Annotated[
        str | None, _shape("LIST", "Numbers of hidden layers.", "1,2,4,8,16,32,64")
    ] = None,
    min_width: Annotated[
        str | None, _shape("N", "Leave out depths that the budget makes narrower.", "16")
    ] = None,
    round_to: Annotated[str | None, _shape("N", _ROUND_TO)] = None,
    fixed_width: Annotated[str | None, _shape("N", "The width in --sweep depth.", "64")] = None,
    fixed_depth: Annotated[str | None, _shape("N", "The depth in --sweep width.", "4")] = None,
    widths: Annotated[
        str | None, _shape("LIST", "The widths in --sweep width.", "16,32,64,128,256")
    ] = None,
    activation: Annotated[
        str | None, _shape("NAME", _ACTIVATION, "relu; softplus for eikonal, tanh for pinn")
    ] = None,
    block: Annotated[str | None, _shape("NAME", _BLOCK, "plain")] = None,
    rows: Annotated[
        str | None, _measurement("LIST", "Rows per call.", "1,256,8192, and 262144 on a GPU")
    ] = None,
    mode: Annotated[str | None, _measurement("NAME", _MODE, "inference")] = None,
    dtype: Annotated[
        str | None, _measurement("NAME", "float32, float16 or bfloat16.", "float32")
    ] = None,
    device: Annotated[
        str | None, _measurement("NAME", "cpu, cuda or cuda:N.", "a GPU if there is one")
    ] = None,
    baselines: Annotated[bool, flag("Measurement", "--baselines", _BASELINES)] = False,
    seconds: Annotated[
        float | None, _measurement("S", "Time to spend on each result.", str(DEFAULT_SECONDS))
    ] = None,
    out: Annotated[
        Path, option("Output", "FOLDER", "The folder for the records and the plot.")
    ] = Path("results"),
    redraw: Annotated[
        Path | None, option("Output", "FILE", "Measure nothing: show and plot saved records.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Compare the latency of wide-shallow and deep-narrow MLPs, fused and eager."""
    typed = {name: value for name, value in locals().items() if value is not None}
    if redraw is not None:
        if baselines or typed.keys() - {"redraw", "out", "json", "baselines"}:
            raise InputError("--redraw shows saved records, so it takes only --out and --json")
        run = read_run(redraw)
        prepare_folder(out)
        if not json:
            print_heading(run.environment)
        return _report(run, out / redraw.name, json)
    seconds = DEFAULT_SECONDS if seconds is None else seconds
    if not 0 < seconds <= 600:
        raise InputError(f"--seconds must be above 0 and at most 600, not {seconds:g}")
    plan = plan_cases(typed)

    # Only now: a mistake above should not have to wait for torch to load.
    from fusedmlp.latency import environment
    from fusedmlp.latency.running import run_benchmark

    name = environment.dtype_name(environment.resolve_dtype(dtype or "float32"))
    where = environment.resolve_device(device)
    prepare_folder(out)
    run = Run(environment=environment.describe_environment(where), results=(), complete=False)
    if not json:
        print_heading(run.environment)
    for note in plan.notes:
        console(stderr=json).print(note, soft_wrap=True)
    records = write_new(out / f"bench-{run.created[:19].replace(':', '')}.json", b"")
    try:
        with progress_bars(log_lines=5) as progress:
            cases = plan.cases(where.type, name)
            run = run_benchmark(run, cases, where, baselines, seconds, records, progress)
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
