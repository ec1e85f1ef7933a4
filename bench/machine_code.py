"""Count what the kernels' machine code does, for a GPU that need not be here.

    python -m bench.machine_code 90                      the table of docs/contributing/kernels.md
    python -m bench.machine_code 89 --shape 32-64x16-4 --dtype float16 float32 --json

Each option takes several values, and every combination of them is built. Compile times mean
something only with an empty TRITON_CACHE_DIR.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch

from bench.kernel_counts import step_code_of
from fusedmlp.errors import InputError
from fusedmlp.execution import activations
from fusedmlp.kernels.chain import IDENTITY, Activation, Call, uniform_call
from fusedmlp.kernels.planning import devices
from fusedmlp.kernels.precompile import compilers
from fusedmlp.latency.records import MODES
from fusedmlp.shapes import parse_shape
from fusedmlp.trust.programs import contenders

DTYPES = ("float16", "bfloat16", "float32", "autocast", "tf32")
_ORDERS = {"eikonal": 1, "pinn": 2}
_MANY_ROWS = 2**20
_SHORT = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}

Kernel = dict[str, Any]


class Case(NamedTuple):
    shape: str
    dtype: str = "float16"
    activation: str = "relu"
    mode: str = "inference"

    def __str__(self) -> str:
        return " ".join(self)

    def call(self) -> Call:
        dtype = {"autocast": "float16", "tf32": "float32"}.get(self.dtype, self.dtype)
        call = uniform_call(
            parse_shape(self.shape).sizes,
            getattr(torch, dtype),
            activation=_activation(self.activation),
            training=self.mode != "inference",
            tf32=self.dtype == "tf32",
        )
        call = replace(call, order=_ORDERS.get(self.mode, 0))
        if self.dtype == "autocast":
            given = call.dtype if call.training else torch.float32  # training casts it beforehand
            return replace(call, input_dtype=given, parameter_dtype=torch.float32)
        return call


NEUS = Case("39-256x8-257", "float32", "softplus", "eikonal")
TABLE = [
    *(Case("32-64x16-4", dtype) for dtype in ("float16", "autocast", "float32")),
    *(Case("32-64x16-4", activation=name) for name in ("tanh", "silu", "gelu")),
    *(Case(shape) for shape in ("2-52x8-1", "2-35x16-1", "2-17x64-1", "32-128x8-4", "2-4999-1")),
    *(Case("63-256x8-4", dtype) for dtype in ("float16", "tf32", "float32")),
    *(Case("32-64x16-4", "float16", name, "training") for name in ("relu", "tanh", "gelu")),
    Case("32-64x16-4", "float32", mode="training"),
    *(Case("63-256x8-4", dtype, mode="training") for dtype in ("float16", "float32")),
    Case("2-20x8-1", "float32", "tanh", "pinn"),
    NEUS,
]

_COLUMNS = {
    "Instructions": "instructions_per_row_layer",
    "Tensor clocks": "tensor_clocks_per_row_layer",
    "Weights": "weights",
    "Weight bytes": "weight_bytes_per_row",
    "Warps": "resident_warps",
    "Registers": "registers",
    "Spilled bytes": "spilled_bytes",
    "Loop": "loop_instructions",
    "Barriers": "loop_barriers",
    "Spills in loop": "loop_spills",
}


def _activation(name: str) -> Activation:
    if name == "gelu_tanh":
        return Activation(name)
    return activations.describe(activations.module_class(name)()) or IDENTITY


def count(
    cases: Iterable[Case], architecture: int, pool: Executor, *, every: bool = False
) -> Iterator[Kernel]:
    """Each kernel of a step, in the first configuration for many rows or in `every` one."""
    device, builds = devices.absent(architecture), []
    for case in cases:
        call = case.call()
        *lower, own = (
            contenders(replace(call, order=order), device, _MANY_ROWS)
            for order in range(call.order + 1)
        )
        for configuration in own[: None if every else 1]:
            all_orders = [*(each[0] for each in lower), configuration]
            build = pool.submit(step_code_of, call, all_orders, architecture)
            builds.append((case, configuration, build))
    for case, configuration, build in builds:
        facts = {**case._asdict(), "configuration": str(configuration)}
        try:
            codes = build.result()
        except RuntimeError as error:
            raise RuntimeError(f"{case} does not compile as {configuration}: {error}") from None
        for code in codes:
            counts = asdict(code)
            yield {"name": counts.pop("kernel"), **facts, **counts}


def table(kernels: Iterable[Kernel]) -> Iterator[str]:
    """Markdown, of the kernels that multiply."""
    head = ("Chain", "Kernel", "Configuration", *_COLUMNS, "Shared KB", "Notes")
    yield f"| {' | '.join(head)} |"
    yield "|---" * len(head) + "|"
    for kernel in kernels:
        if kernel["tensor_core_instructions"] or kernel["loop_instructions"] or kernel["fault"]:
            notes = filter(None, ("serialised" * kernel["serialised"], kernel["fault"]))
            cells = (
                " ".join(kernel[key] for key in Case._fields),
                kernel["name"].removeprefix("fusedmlp_"),
                kernel["configuration"],
                *(_cell(kernel[key]) for key in _COLUMNS.values()),
                str(kernel["shared_bytes"] // 1024),
                "; ".join(notes),
            )
            yield f"| {' | '.join(cells)} |"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if value >= 100 else 1}f}"
    return "–" if value is None else str(value)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "architecture",
        nargs="?",
        type=lambda text: int(text.removeprefix("sm_")),
        default=90,
        choices=devices.SHARED_KB,
    )
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    parser.add_argument("--shape", **several, help="such as 32-64x16-4")
    parser.add_argument("--dtype", **several, type=lambda x: _SHORT.get(x, x), choices=DTYPES)
    parser.add_argument("--activation", **several, help="relu unless given")
    parser.add_argument("--mode", **several, choices=MODES)
    parser.add_argument("--all", action="store_true", help="every configuration, not the first")
    parser.add_argument("--json", action="store_true", help="every count, of every kernel")
    parser.add_argument("--workers", type=int, help="processes that compile; one to a core")
    return parser


def main(arguments: list[str] | None = None) -> None:
    parser = _parser()
    given = parser.parse_args(arguments)
    chosen = [getattr(given, field) for field in Case._fields]
    cases = TABLE
    if any(chosen):
        values = [each or [usual] for each, usual in zip(chosen, TABLE[0], strict=True)]
        cases = [Case(*each) for each in itertools.product(*values)]
    with compilers(given.workers) as pool:
        kernels = count(cases, given.architecture, pool, every=given.all)
        try:
            if given.json:
                print(json.dumps({"kernels": list(kernels)}, indent=2, ensure_ascii=False))
            else:
                for line in table(kernels):
                    print(line, flush=True)
        except InputError as error:
            parser.error(str(error))
        except RuntimeError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
