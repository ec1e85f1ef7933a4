"""How much of each network is fused on an H100. It is planned and counted, and needs no GPU."""

import warnings
from dataclasses import dataclass
from functools import partial
from unittest import mock

from torch.autograd.profiler_legacy import profile
from torch.distributions import Distribution

import fusedmlp
from bench.tuning import launch_left_out
from tests.zoo import ZOO

PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::mv"}
PRODUCTS |= {"aten::convolution", "aten::convolution_backward"}
HEADER = ("Network", "Layers", "Fused by `fuse`", "Fused by `compile`", "Products in kernels")


@dataclass
class Coverage:
    layers: int
    by_fuse: int
    by_compile: int
    products: int  # of a first-order training step in eager
    left_to_torch: int  # of the same step, compiled

    def cells(self):
        share = f"{self.products - self.left_to_torch} of {self.products}"
        return self.layers, self.by_fuse, self.by_compile, share


def operators_of(call, names):
    """How many of these operators PyTorch runs. A dispatch mode would switch the kernels off."""
    # The newer profiler looks for a GPU, and says so on standard error.
    with warnings.catch_warnings(action="ignore", category=FutureWarning), profile() as profiled:
        call()
    return sum(event.name in names for event in profiled.function_events)


def coverage_of(name):
    case = ZOO[name]()
    products = operators_of(lambda: case.step(case.model), PRODUCTS)
    compiled = fusedmlp.compile(case.model, inplace=case.inplace)
    explained = fusedmlp.explain(partial(case.call, compiled), *case.args, gpu="sm_90")
    # Outputs then hold whatever was in memory, which a distribution may reject.
    with launch_left_out(), mock.patch.object(Distribution, "_validate_args", False):
        case.step(compiled)
        left = operators_of(lambda: case.step(compiled), PRODUCTS)
    with warnings.catch_warnings(action="ignore"):
        fused = fusedmlp.fuse(ZOO[name]().model)
    by_fuse = fusedmlp.explain(partial(case.call, fused), *case.args, gpu="sm_90").fused_layers
    return Coverage(explained.total_layers, by_fuse, explained.fused_layers, products, left)


def table(coverages):
    rows = [HEADER, ["---"] * len(HEADER)]
    rows += [(name, *coverage.cells()) for name, coverage in coverages.items()]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)
