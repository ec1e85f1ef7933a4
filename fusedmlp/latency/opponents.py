"""Every implementation by name, with the compilers and libraries that this package races."""

import importlib.util
import os
from functools import partial
from types import FunctionType

import torch
from torch import Tensor, nn

from fusedmlp.kernels.compat import pin_tools
from fusedmlp.latency.cases import Case
from fusedmlp.latency.grids import TCNN_ACTIVATIONS, module_of, network_config
from fusedmlp.latency.variants import Builder, Variant, eager, frozen, fused, in_graph
from fusedmlp.latency.workload import Workload

_TCNN_WIDTHS = (16, 32, 64, 128)  # those of its FullyFusedMLP
_TCNN_PADDING = 16


class NotApplicable(Exception):
    """An implementation cannot run this case. The message says why."""


def _compiled(workload: Workload, mode: str) -> Variant:
    if workload.device.type == "cuda" and os.environ.get("TRITON_INTERPRET") == "1":
        raise NotApplicable("TRITON_INTERPRET=1 would put its kernels in the interpreter")
    if workload.case.order:
        raise NotApplicable("torch.compile has no second backward pass")
    if workload.device.type == "cuda" and not torch.version.hip:
        pin_tools()  # or later cases would compile our kernels again, with another ptxas
    model = workload.copy_of_model()

    def forward(x: Tensor) -> Tensor:
        return model(x)

    # Dynamo compiles one code object at most eight times, and tries each earlier version's guards
    # on every call. A copy of the code starts afresh without clearing the caller's caches.
    fresh = FunctionType(forward.__code__.replace(), globals(), closure=forward.__closure__)
    compiled = torch.compile(fresh, mode=mode, fullgraph=True, dynamic=False)
    return Variant("inductor", workload.steps(compiled, model.parameters()))


def _autotuned(workload: Workload) -> Variant:
    # The graphs of mode="max-autotune" copy the input on every call. Ours are the faster opponent.
    build = partial(_compiled, mode="max-autotune-no-cudagraphs")
    return in_graph(build)(workload) if workload.device.type == "cuda" else build(workload)


def _tiny_cuda_nn(workload: Workload) -> Variant:
    case = workload.case
    hidden = set(case.shape.sizes[1:-1])
    if case.order:
        raise NotApplicable("its fused network has no second backward pass")
    if case.dtype != "float16":
        raise NotApplicable("it computes in float16 only")
    if len(hidden) != 1 or not hidden <= set(_TCNN_WIDTHS):
        raise NotApplicable(f"its fused network needs one hidden width of {_TCNN_WIDTHS}")
    plain = case.block == "plain" and not (case.layer_norm or case.dropout or case.members)
    if not plain or not {case.activation, case.output_activation} <= set(TCNN_ACTIVATIONS):
        raise NotApplicable("it lacks this network's activation or normalisation")
    import tinycudann

    if case.grid:  # as a twin, only its output is checked: it sums the table's gradient in fp16
        network, twin = module_of(tinycudann, case, workload.model), workload.model
    else:
        sizes = case.shape.sizes
        network = tinycudann.Network(sizes[0], sizes[-1], network_config(case))
        # It has no biases, and one flat parameter: each weight row by row, padded to whole tiles.
        twin, flat = workload.copy_of_model(), []
        for layer in (each for each in twin if isinstance(each, nn.Linear)):
            layer.register_parameter("bias", None)
            right, below = (-size % _TCNN_PADDING for size in layer.weight.shape[::-1])
            flat.append(nn.functional.pad(layer.weight, [0, right, 0, below]).ravel())
        network.load_state_dict({"params": torch.cat(flat).detach()})
    if hasattr(tinycudann, "supports_jit_fusion"):  # from its version 2, and off unless asked for
        network.jit_fusion = tinycudann.supports_jit_fusion()
    # It reads float32, and would otherwise pay for a cast on every call.
    steps = tuple(
        workload.step(network, list(network.parameters()), x.float(), workload.output_gradient)
        for x in workload.inputs
    )
    return Variant("tiny-cuda-nn", steps, own_memory=True, twin=twin)


BUILDERS: dict[str, Builder] = {
    "fused": fused,
    "fused-graph": in_graph(fused),
    "frozen": frozen,
    "eager": eager,
    "eager-graph": in_graph(eager),
    "compile": partial(_compiled, mode="default"),
    "compile-autotune": _autotuned,
    "tiny-cuda-nn": _tiny_cuda_nn,
}


def builders_for(case: Case, device: torch.device, *, baselines: bool) -> dict[str, Builder]:
    """Fused and eager, and with `baselines` everything else that exists for this device."""
    on_gpu = device.type == "cuda"
    exists = {
        "fused-graph": on_gpu,
        "frozen": not (case.training or case.grid) and case.block == "plain",
        "eager-graph": on_gpu,
        "tiny-cuda-nn": on_gpu and importlib.util.find_spec("tinycudann") is not None,
    }
    names = [name for name in BUILDERS if exists.get(name, True)]
    return {name: BUILDERS[name] for name in (names if baselines else ("fused", "eager"))}
