"""`fusedmlp check`: whether the kernels are right on this machine."""

import os
import time
import warnings
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fusedmlp.errors import InputError, Refusal
from fusedmlp.reports.console import JsonFlag, console, print_json, warn

if TYPE_CHECKING:
    from fusedmlp.kernels.planning.devices import Device

_CASES_BETWEEN_ESTIMATES = 5


def check(
    device: Annotated[
        str | None, typer.Option(help="cuda, cuda:N or cpu. The default is a GPU if there is one.")
    ] = None,
    repeats: Annotated[
        int | None,
        typer.Option(min=1, help="Runs that must agree bit for bit: 50 on a GPU, else 1."),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Only the most used kernels.")] = False,
    json: JsonFlag = False,
) -> None:
    """Run every kernel configuration against PyTorch, and fail on a mismatch."""
    from fusedmlp.latency.environment import describe_environment, resolve_device
    from fusedmlp.reports import check_text as report
    from fusedmlp.trust.qualification import cases, qualify

    place = resolve_device(device)
    environment, target = describe_environment(place), _target(place)
    on_gpu, screen = target.kind == "gpu", console(stderr=json)
    todo, repeats = cases(target, quick=quick), repeats or (50 if on_gpu else 1)
    screen.print(*report.heading(environment, on_gpu, len(todo)), sep="\n")
    results, start = [], time.monotonic()
    for done, outcome in enumerate(qualify(todo, target, repeats), 1):
        results.append(report.case_record(outcome))
        screen.print(report.case_line(results[-1]), soft_wrap=True)
        if done < len(todo) and (done == 1 or done % _CASES_BETWEEN_ESTIMATES == 0):
            warn(report.progress(done, len(todo), time.monotonic() - start))
    document = report.check_record(environment, on_gpu, repeats, results)
    if json:
        print_json(document)
    screen.print(*report.summary(results), sep="\n")
    raise typer.Exit(0 if document["passed"] else 1)


def _target(place: Any) -> "Device":
    from fusedmlp.dispatch.backend import State
    from fusedmlp.dispatch.plans import programs_for
    from fusedmlp.kernels.planning.devices import INTERPRETER

    if place.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    with warnings.catch_warnings(action="ignore"):
        found = programs_for(place, State("triton", cpu=INTERPRETER))
    if isinstance(found, Refusal):
        raise InputError(f"there are no kernels to check, and models take PyTorch's path: {found}")
    return found.device
