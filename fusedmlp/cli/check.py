"""`fusedmlp check`: whether the kernels are right on this machine."""

import os
import time
import warnings
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fusedmlp.errors import InputError, Refusal
from fusedmlp.reports.console import JsonFlag, console, print_json, warn
from fusedmlp.shapes.shape import Shape

if TYPE_CHECKING:
    from fusedmlp.kernels.planning.devices import Device
    from fusedmlp.trust.qualification import Outcome

_CASES_BETWEEN_ESTIMATES = 5
_NO_GPU = (
    "No GPU is in use: the kernels run in Triton's interpreter and are compiled for sm_90. "
    "That cannot show a race or a miscompilation."
)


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
    from fusedmlp.trust.qualification import cases, qualify

    place = resolve_device(device)
    environment, target = describe_environment(place), _target(place)
    on_gpu, screen = target.kind == "gpu", console(stderr=json)
    screen.print(
        f"{environment.hardware}{f' ({environment.capability})' * on_gpu}, "
        f"Python {environment.python}, torch {environment.torch}, Triton {environment.triton}, "
        f"fusedmlp {environment.fusedmlp}"
    )
    if not on_gpu:
        screen.print(_NO_GPU)

    todo, repeats = cases(target, quick=quick), repeats or (50 if on_gpu else 1)
    screen.print(f"Checking {len(todo)} cases.")
    results, start = [], time.monotonic()
    for done, outcome in enumerate(qualify(todo, target, repeats), 1):
        results.append(_record(outcome))
        screen.print(_line(results[-1]), soft_wrap=True)
        if done < len(todo) and (done == 1 or done % _CASES_BETWEEN_ESTIMATES == 0):
            warn(_progress(done, len(todo), time.monotonic() - start))

    failed = sum(result["status"] == "failed" for result in results)
    if json:
        print_json(
            {
                "format": "fusedmlp-check",
                "format_version": 1,
                "environment": asdict(environment),
                "ran_on": "gpu" if on_gpu else "interpreter and compiler",
                "repeats": repeats,
                "passed": not failed,
                "results": results,
            }
        )
    if unused := sum(result["status"] == "unused" for result in results):
        screen.print(
            f"In {unused} of {len(results)} cases, split fp32 products are less precise here than "
            "promised. Models will use a slower kernel in their place."
        )
    screen.print(
        f"{failed} of {len(results)} cases failed."
        if failed
        else f"No mismatch in {len(results)} cases."
    )
    raise typer.Exit(1 if failed else 0)


def _progress(done: int, total: int, seconds: float) -> str:
    left = seconds / done * (total - done)
    estimate = f"{left / 60:.0f} min" if left >= 90 else f"{left:.0f} s"
    return f"{done} of {total} cases done, about {estimate} left"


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


def _record(outcome: "Outcome") -> dict[str, Any]:
    from fusedmlp.latency.environment import dtype_name

    call = outcome.case.call
    dtype = dtype_name(call.dtype)
    autocast = call.parameter_dtype != call.dtype
    return {
        "sizes": list(call.chain.sizes),
        "activation": call.chain.layers[0].activation.name,
        "norm": next((layer.norm.name for layer in call.chain.layers if layer.norm), None),
        "dtype": "tf32" if call.tf32 else f"autocast {dtype}" if autocast else dtype,
        "mode": "training" if call.training else "inference",
        "order": call.order,
        "configuration": str(outcome.case.configuration),
        "status": outcome.status,
        "detail": outcome.detail,
    }


def _line(result: dict[str, Any]) -> str:
    what = f"{Shape(result['sizes'])} {result['activation']}"
    what += f" {result['norm']} norm" if result["norm"] else ""
    mode = f"order {result['order']}" if result["order"] else result["mode"]
    how = f"{result['dtype']:9} {mode:10}{result['configuration']}"
    line = f"{result['status']:7}{what:27} {how}"
    return f"{line}: {result['detail']}" if result["detail"] else line
