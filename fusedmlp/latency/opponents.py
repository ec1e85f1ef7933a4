"""Every implementation by name, with the compilers and libraries that this package races."""

import copy
import importlib.util
import os
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fusedmlp.kernels.compat import pin_tools
from fusedmlp.latency.cases import Case
from fusedmlp.latency.grids import module_of
from fusedmlp.latency.variants import (
    Builder,
    NotApplicable,
    Variant,
    eager,
    frozen,
    fused,
    in_graph,
)
from fusedmlp.latency.workload import Workload

_TCNN_WIDTHS = (16, 32, 64, 128)  # those of its FullyFusedMLP
_TCNN_PADDING = 16
_TCNN_ACTIVATIONS = {None: "None", "relu": "ReLU", "sigmoid": "Sigmoid", "tanh": "Tanh"}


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


def _switch_jit_on(library: Any, module: nn.Module) -> None:
    if hasattr(library, "supports_jit_fusion"):  # from its version 2, and off unless asked for
        module.jit_fusion = library.supports_jit_fusion()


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
    if not plain or not {case.activation, case.output_activation} <= set(_TCNN_ACTIVATIONS):
        raise NotApplicable("it lacks this network's activation or normalisation")
    import tinycudann

    if case.grid:
        field = module_of(tinycudann, case, workload.model)
        _switch_jit_on(tinycudann, field)
        steps = workload.steps(field, field.parameters())
        # As a twin, only its output is checked: it sums the table's gradient in fp16.
        return Variant("tiny-cuda-nn", steps, own_memory=True, twin=workload.model)
    network = tinycudann.Network(
        case.shape.sizes[0],
        case.shape.sizes[-1],
        {
            "otype": "FullyFusedMLP",
            "activation": _TCNN_ACTIVATIONS[case.activation],
            "output_activation": _TCNN_ACTIVATIONS[case.output_activation],
            "n_neurons": hidden.pop(),
            "n_hidden_layers": case.shape.depth,
        },
    )
    _switch_jit_on(tinycudann, network)
    # It has no biases, and one flat parameter: each weight row by row, padded to whole tiles.
    twin, flat = copy.deepcopy(workload.model), []
    with torch.no_grad():
        for layer in twin:
            if isinstance(layer, nn.Linear):
                layer.register_parameter("bias", None)
                padding = [-layer.in_features % _TCNN_PADDING, -layer.out_features % _TCNN_PADDING]
                flat.append(nn.functional.pad(layer.weight, [0, padding[0], 0, padding[1]]).ravel())
        network.params.copy_(torch.cat(flat))
    # It reads float32, and would otherwise pay for a cast on every call.
    steps = tuple(
        workload.step(network, [network.params], x.float(), workload.output_gradient)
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
