"""What `fusedmlp check` prints."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from fusedmlp.latency.environment import dtype_name
from fusedmlp.latency.records import Environment
from fusedmlp.shapes.shape import Shape
from fusedmlp.trust.qualification import Outcome

Record = dict[str, Any]
_NO_GPU = (
    "No GPU is in use: the kernels run in Triton's interpreter and are compiled for sm_90. "
    "That cannot show a race or a miscompilation."
)


def heading(environment: Environment, on_gpu: bool, cases: int) -> Iterator[str]:
    card = f" ({environment.capability})" if on_gpu else ""
    yield (
        f"{environment.hardware}{card}, Python {environment.python}, torch {environment.torch}, "
        f"Triton {environment.triton}, fusedmlp {environment.fusedmlp}"
    )
    if not on_gpu:
        yield _NO_GPU
    yield f"Checking {cases} cases."


def progress(done: int, total: int, seconds: float) -> str:
    left = seconds / done * (total - done)
    estimate = f"{left / 60:.0f} min" if left >= 90 else f"{left:.0f} s"
    return f"{done} of {total} cases done, about {estimate} left"


def case_record(outcome: Outcome) -> Record:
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


def case_line(result: Record) -> str:
    what = f"{Shape(result['sizes'])} {result['activation']}"
    what += f" {result['norm']} norm" if result["norm"] else ""
    mode = f"order {result['order']}" if result["order"] else result["mode"]
    how = f"{result['dtype']:9} {mode:10}{result['configuration']}"
    line = f"{result['status']:7}{what:27} {how}"
    return f"{line}: {result['detail']}" if result["detail"] else line


def check_record(
    environment: Environment, on_gpu: bool, repeats: int, results: Sequence[Record]
) -> Record:
    return {
        "format": "fusedmlp-check",
        "format_version": 1,
        "environment": asdict(environment),
        "ran_on": "gpu" if on_gpu else "interpreter and compiler",
        "repeats": repeats,
        "passed": all(result["status"] != "failed" for result in results),
        "results": results,
    }


def summary(results: Sequence[Record]) -> Iterator[str]:
    statuses, total = [result["status"] for result in results], len(results)
    if unused := statuses.count("unused"):
        yield (
            f"In {unused} of {total} cases, split fp32 products are less precise here than "
            "promised. Models will use a slower kernel in their place."
        )
    failed = statuses.count("failed")
    yield f"{failed} of {total} cases failed." if failed else f"No mismatch in {total} cases."
