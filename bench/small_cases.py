"""A few kernel launches for compute-sanitizer to watch: `python -m bench.small_cases`.

Without a GPU it needs TRITON_INTERPRET=1, and `--few` then saves time.
"""

import sys
from contextlib import nullcontext
from dataclasses import replace

import torch

import fusedmlp
from bench import tuning
from fusedmlp.latency.agreement import Reference
from fusedmlp.latency.cases import Case
from fusedmlp.latency.environment import resolve_device
from fusedmlp.latency.records import FIRST_ORDER_MODES
from fusedmlp.latency.variants import fused_copy
from fusedmlp.latency.workload import build_workload
from fusedmlp.shapes.parsing import parse_shape

# Ragged sizes and row counts, since a wrong mask shows only at the edge of a tile.
_CHAINS = (
    Case(parse_shape("63-17-33-3"), 1, "float16"),
    Case(parse_shape("27-128x3-5"), 129, "float16"),
    Case(parse_shape("14-192-192-1"), 65, "float16"),
    Case(parse_shape("14-192-192-1"), 65, "float32"),
    Case(parse_shape("2-1001-1"), 127, "float16"),
    Case(parse_shape("9-52x5-3"), 129, "float16", block="residual"),
)
_IN_EVERY_CONFIGURATION = (
    Case(parse_shape("32-64x5-4"), 257, "float16"),
    Case(parse_shape("30-52x5-4"), 1031, "float16"),  # many rows have other configurations
    Case(parse_shape("10-32x4-1"), 1031, "float32"),
)
_DERIVATIVES = (
    Case(parse_shape("3-52x3-1"), 65, "float16", "eikonal", "softplus"),
    Case(parse_shape("2-20x3-1"), 65, "float32", "pinn", "tanh"),
)


def _run(case: Case, device: torch.device) -> list[tuple[str, str | None]]:
    """For each configuration, its path and what was wrong."""
    workload, found = build_workload(case, device), []
    model, x = fused_copy(workload), workload.inputs[0]
    every = replace(case, mode="inference") in _IN_EVERY_CONFIGURATION
    for configuration in tuning.configurations(model, x) if every else [None]:
        with tuning.pinned(configuration) if configuration else nullcontext():
            path = fusedmlp.explain(model, x).path
            step = workload.steps(model, model.parameters())[0]
            problem = Reference(workload, workload.model).disagreement(step)
        what = f"{case.shape}, rows {case.rows}, {case.dtype}, {case.mode}"
        print(f"{what}, {configuration or 'as offered'}, path {path}: {problem or 'right'}")
        found.append((path, problem))
    return found


def main() -> int:
    chains = (*_CHAINS, *_IN_EVERY_CONFIGURATION)
    cases = [*(replace(c, mode=mode) for c in chains for mode in FIRST_ORDER_MODES), *_DERIVATIVES]
    found = []
    for case in cases[: 2 if "--few" in sys.argv else None]:
        with fusedmlp.backend("triton"), torch.set_grad_enabled(case.training):
            found += _run(case, resolve_device())
    launched = any("triton" in path or "interpreter" in path for path, _ in found)
    if not launched:
        print("error: no case ran a kernel, so nothing was checked", file=sys.stderr)
    return int(any(problem for _, problem in found) or not launched)


if __name__ == "__main__":
    sys.exit(main())
