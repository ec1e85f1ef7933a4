"""A few kernel launches for compute-sanitizer to watch: `python -m bench.small_cases`.

Without a GPU it needs TRITON_INTERPRET=1, and `--few` then saves time.
"""

import sys

import torch

import fusedmlp
from fusedmlp.latency.agreement import Reference
from fusedmlp.latency.cases import Case
from fusedmlp.latency.environment import resolve_device
from fusedmlp.latency.records import FIRST_ORDER_MODES
from fusedmlp.latency.workload import build_workload
from fusedmlp.shapes.parsing import parse_shape

# Ragged sizes and row counts, since a wrong mask shows only at the edge of a tile.
_CHAINS = (
    ("32-64x5-4", 257, "float16"),
    ("27-128x3-5", 129, "float16"),
    ("63-17-33-3", 1, "float16"),
    ("14-192-192-1", 65, "float16"),
    ("2-1001-1", 127, "float16"),
    ("10-32x4-1", 129, "float32"),
)


def main() -> int:
    device, wrong, launched = resolve_device(), 0, 0
    for text, rows, dtype in _CHAINS[2:3] if "--few" in sys.argv else _CHAINS:
        for mode in FIRST_ORDER_MODES:
            workload = build_workload(Case(parse_shape(text), rows, dtype, mode), device)
            model = fusedmlp.fuse(workload.copy_of_model())
            with fusedmlp.backend("triton"), torch.set_grad_enabled(workload.case.training):
                path = fusedmlp.explain(model, workload.inputs[0]).path
                step = workload.steps(model, model.parameters())[0]
                problem = Reference(workload, workload.model).disagreement(step)
            wrong += problem is not None
            launched += "triton" in path or "interpreter" in path
            print(f"{text}, rows {rows}, {dtype}, {mode}, path {path}: {problem or 'right'}")
    if not launched:
        print("error: no case ran a kernel, so nothing was checked", file=sys.stderr)
    return int(wrong > 0 or not launched)


if __name__ == "__main__":
    sys.exit(main())
