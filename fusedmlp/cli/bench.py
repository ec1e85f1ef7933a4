"""`fusedmlp bench`: time shapes fused and eager, save the records, and say what they show."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from fusedmlp.cli.bench_plan import Request, plan_cases
from fusedmlp.errors import InputError
from fusedmlp.files import prepare_folder, write_atomically
from fusedmlp.latency.cases import DEFAULT_SECONDS, Case
from fusedmlp.latency.records import Run, as_document, read_run, write_run
from fusedmlp.reports.bench_table import print_heading, print_results, rows_label
from fusedmlp.reports.bench_verdict import print_verdict
from fusedmlp.reports.console import JsonFlag, console, print_json

if TYPE_CHECKING:
    import torch


def _option(panel: str, text: str, metavar: str, default: object = None) -> typer.models.OptionInfo:
    shown = False if default is None else str(default)
    return typer.Option(help=text, metavar=metavar, show_default=shown, rich_help_panel=panel)


def bench(
    shapes: Annotated[
        list[str] | None,
        typer.Argument(
            help="What to time instead of a sweep: shapes such as 32-64x16-4, or checkpoints.",
            metavar="[SHAPE|CHECKPOINT]...",
        ),
    ] = None,
    sweep: Annotated[
        list[str] | None,
        _option(
            "Shapes",
            "parameters: wide against deep at one budget. depth, width: one grows, the other is "
            "fixed. real: the networks of public projects. May be repeated.",
            "NAME",
            "parameters",
        ),
    ] = None,
    params: Annotated[str | None, _option("Shapes", "The parameter budget.", "N", "20k")] = None,
    inputs: Annotated[str | None, _option("Shapes", "Input features.", "N", 2)] = None,
    outputs: Annotated[str | None, _option("Shapes", "Output features.", "N", 1)] = None,
    depths: Annotated[
        str | None, _option("Shapes", "Numbers of hidden layers.", "LIST", "1,2,4,8,16,32,64")
    ] = None,
    min_width: Annotated[
        str | None, _option("Shapes", "Leave out depths that the budget makes narrower.", "N", 16)
    ] = None,
    round_to: Annotated[
        str | None,
        _option(
            "Shapes",
            "Also time each width rounded down to a multiple of this. Tensor cores like 16.",
            "N",
        ),
    ] = None,
    fixed_width: Annotated[
        str | None, _option("Shapes", "The width in --sweep depth.", "N", 64)
    ] = None,
    fixed_depth: Annotated[
        str | None, _option("Shapes", "The depth in --sweep width.", "N", 4)
    ] = None,
    widths: Annotated[
        str | None, _option("Shapes", "The widths in --sweep width.", "LIST", "16,32,64,128,256")
    ] = None,
    activation: Annotated[
        str | None,
        _option(
            "Shapes",
            "After each hidden layer: relu, tanh, gelu and so on. A checkpoint does not record it.",
            "NAME",
            "relu; softplus for eikonal, tanh for pinn",
        ),
    ] = None,
    block: Annotated[
        str | None,
        _option(
            "Shapes",
            "plain, or residual: blocks of a LayerNorm, two layers and a skip. Depths then count "
            "blocks.",
            "NAME",
            "plain",
        ),
    ] = None,
    rows: Annotated[
        str | None,
        _option("Measurement", "Rows per call.", "LIST", "1,256,8192, and 262144 on a GPU"),
    ] = None,
    mode: Annotated[
        str | None,
        _option(
            "Measurement",
            "inference. training: forward and backward. eikonal, pinn: training with a loss on "
            "the network's first or second derivatives.",
            "NAME",
            "inference",
        ),
    ] = None,
    dtype: Annotated[
        str | None, _option("Measurement", "float32, float16 or bfloat16.", "NAME", "float32")
    ] = None,
    device: Annotated[
        str | None, _option("Measurement", "cpu, cuda or cuda:N.", "NAME", "a GPU if there is one")
    ] = None,
    baselines: Annotated[
        bool,
        typer.Option(
            "--baselines",
            help="Also time CUDA graphs, freeze, torch.compile and tiny-cuda-nn, and measure the "
            "device's ceilings. Compiling can take minutes for each shape and row count.",
            rich_help_panel="Measurement",
        ),
    ] = False,
    seconds: Annotated[
        float | None, _option("Measurement", "Time to spend on each result.", "S", DEFAULT_SECONDS)
    ] = None,
    out: Annotated[
        Path, _option("Output", "The folder for the records and the plot.", "FOLDER", "results")
    ] = Path("results"),
    redraw: Annotated[
        Path | None, _option("Output", "Measure nothing: show and plot saved records.", "FILE")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Compare the latency of wide-shallow and deep-narrow MLPs, fused and eager."""
    request = Request(
        shapes=shapes,
        sweep=sweep,
        params=params,
        inputs=inputs,
        outputs=outputs,
        depths=depths,
        min_width=min_width,
        round_to=round_to,
        fixed_width=fixed_width,
        fixed_depth=fixed_depth,
        widths=widths,
        rows=rows,
        mode=mode,
        activation=activation,
        block=block,
    )
    if redraw is not None:
        if request != Request() or baselines or (dtype, device, seconds) != (None, None, None):
            raise InputError("--redraw shows saved records, so it takes only --out and --json")
        run = read_run(redraw)
        prepare_folder(out)
        if not json:
            print_heading(run.environment)
        _report(run, out / redraw.name, json)
        return
    seconds = DEFAULT_SECONDS if seconds is None else seconds
    if not (math.isfinite(seconds) and 0 < seconds <= 600):
        raise InputError(f"--seconds must be above 0 and at most 600, not {seconds:g}")
    plan = plan_cases(request)

    # Only now: a mistake above should not have to wait for torch to load.
    from fusedmlp.latency.environment import (
        describe_environment,
        dtype_name,
        resolve_device,
        resolve_dtype,
    )

    name, chosen = dtype_name(resolve_dtype(dtype or "float32")), resolve_device(device)
    prepare_folder(out)
    run = Run(environment=describe_environment(chosen), results=(), complete=False)
    if not json:
        print_heading(run.environment)
    for note in plan.notes:
        console(stderr=json).print(note)
    run, records = _measure(run, plan.cases(chosen.type, name), chosen, baselines, seconds, out)
    _report(run, records, json, saved=True)
    _exit_on_failure(run)


def _measure(
    run: Run,
    cases: Sequence[Case],
    device: "torch.device",
    baselines: bool,
    seconds: float,
    out: Path,
) -> tuple[Run, Path]:
    """Saves as it goes, so that a run that is cut short keeps what it has."""
    from fusedmlp.latency.ceilings import measure_ceiling, with_shares
    from fusedmlp.latency.measure import heats, measure_cases
    from fusedmlp.latency.opponents import builders_for

    errors = console(stderr=True)
    records = _claim(out / f"bench-{run.created[:19].replace(':', '')}.json")
    builders = builders_for(cases[0], device, baselines=baselines)
    # No refreshing thread: it would take the interpreter's lock in the middle of a timed call.
    progress = Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=errors,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        disable=not errors.is_terminal,
    )
    done = saved = 0

    def show(size: int, share: float) -> None:
        progress.update(task, completed=done + size * share, refresh=True)

    try:
        write_run(records, run)
        with progress:
            task = progress.add_task("Warming up", total=len(cases))
            if baselines:
                run = replace(run, ceilings=(measure_ceiling(cases[0].dtype, device, seconds),))
            for heat in heats(cases):
                what = f"{len(heat)} shapes" if len(heat) > 1 else heat[0].shape
                label = f"{what} at {rows_label(heat[0].rows)}"
                progress.update(task, description=f"Timing {label}", refresh=True)
                found = measure_cases(heat, device, builders, seconds, partial(show, len(heat)))
                done += len(heat)
                results = (*run.results, *(with_shares(result, run.ceilings) for result in found))
                run = replace(run, results=results, complete=done == len(cases))
                write_run(records, run)
                saved = done
                if progress.disable and not run.complete:
                    errors.print(f"Timed {label} ({done / len(cases):.0%} done)")
    except BaseException:
        if saved:
            errors.print(f"The results so far are in {records}", soft_wrap=True)
        else:
            records.unlink()
        raise
    return run, records


def _claim(wanted: Path) -> Path:
    """Create an empty file under a name that no earlier run, or one beside this, is using."""
    path, attempt = wanted, 1
    while True:
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            attempt += 1
            path = wanted.with_stem(f"{wanted.stem}-{attempt}")
        else:
            return path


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
        plot = _claim(records.with_suffix(".png"))
        try:
            write_atomically(plot, picture)
        except BaseException:
            plot.unlink()
            raise
        screen.print(f"Plot:    {plot}", soft_wrap=True)


def _exit_on_failure(run: Run) -> None:
    failed = [result for result in run.results if result.error]
    faults = [result for result in failed if result.is_fault]
    if faults or len(failed) == len(run.results):
        first = (faults or failed)[0]
        where = f"{first.implementation} {first.shape} at {rows_label(first.rows)}"
        console(stderr=True).print(f"error: {where}: {first.error}", soft_wrap=True)
        raise typer.Exit(1)
