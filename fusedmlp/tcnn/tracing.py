"""One call of a module under torch.compile, which traces `run`, and the operators that it emits.

Exports get PyTorch's own operations, so that they load without this package.
"""

import json
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fusedmlp import compat
from fusedmlp.dispatch import tracing
from fusedmlp.dispatch.backend import State, settings
from fusedmlp.dispatch.plans import programs_for
from fusedmlp.dispatch.reports import strict_error
from fusedmlp.dispatch.site import ORDINARY
from fusedmlp.errors import Refusal
from fusedmlp.execution import encodings
from fusedmlp.kernels.encodings import Layout, Level, Part, Result
from fusedmlp.kernels.planning.devices import INTERPRETER
from fusedmlp.tcnn.dispatch import ATOMICS, Kernels
from fusedmlp.tcnn.running import Runner


def run(runner: Runner, x: Tensor, params: Tensor, dtype: torch.dtype, loss_scale: float) -> Tensor:
    """What `runner(...)` is in eager code."""
    plain = compat.exporting() or compat.transformed()
    plain = plain or type(x) not in ORDINARY or type(params) not in ORDINARY
    inner, chain = runner.inner_dtype(x, dtype, plain=plain), runner.chain
    learning = torch.is_grad_enabled()
    scale = float(loss_scale) if learning and chain is not None and inner == torch.float16 else 1.0
    wanted = learning and x.requires_grad, learning and params.requires_grad
    fused = not (plain or settings.now.name == "torch") and (
        x.is_cuda or settings.now.cpu is not None
    )
    if fused:
        fused, fault = _has_kernels(runner.description, x.device, inner, *wanted)
        if fault and settings.now.strict:
            raise strict_error(fault)
    if fused:
        y = encode(x, params, runner.description, inner, 1 / scale)
    else:
        y = _border(encodings.encode(runner.layout.parts, x, params), 1 / scale).to(inner)
    if chain is None:
        return y.to(dtype)
    matrices = _border(params[: runner.matrices], 1 / scale)
    y = runner.network(lambda x, weights: tracing.run_chain(chain, x, weights), y, matrices)
    return _border(y.to(dtype), scale)


def _border(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else rescale(tensor, 1.0, factor)


@cache
def _layout(description: str) -> tuple[Layout, int]:
    (inputs, columns, listed), size = json.loads(description)
    parts = []
    for part in map(Part._make, listed):
        levels = (x._replace(steps=tuple(x.steps)) for x in map(Level._make, part.levels))
        parts.append(part._replace(levels=tuple(levels)))
    return Layout(inputs, columns, tuple(parts)), size


def _kernels(
    description: str, device: torch.device, dtype: torch.dtype, *results: Result
) -> Kernels | Refusal:
    """A graph is committed to the kernels, whatever the backend has become."""
    programs = programs_for(device, State("triton", cpu=settings.now.cpu or INTERPRETER))
    if isinstance(programs, Refusal):
        return programs
    kernels = Kernels(programs, *_layout(description), dtype)
    return kernels.refusal(*results) or kernels


@compat.constant_when_traced
def _has_kernels(
    description: str, device: Any, dtype: Any, of_x: bool, of_table: bool
) -> tuple[bool, str]:
    """And if not, what strict mode objects to. Really runs while the graph is traced."""
    wanted: dict[Result, bool] = {"features": True, "input": of_x, "table": of_table}
    found = _kernels(description, device, dtype, *filter(wanted.get, wanted))
    refused = isinstance(found, Refusal)
    return not refused, str(found) if refused and found is not ATOMICS else ""


def _committed(description: str, x: Tensor, dtype: torch.dtype, result: Result) -> Kernels:
    if isinstance(found := _kernels(description, x.device, dtype, result), Refusal):
        raise RuntimeError(f"a compiled fusedmlp graph cannot run here: {found}")
    return found


def _features(x: Tensor, params: Tensor, description: str, dtype: torch.dtype, _: float) -> Tensor:
    return x.new_empty((x.shape[0], _layout(description)[0].columns), dtype=dtype)


@torch.library.custom_op("fusedmlp::encode", mutates_args=())
def encode(
    x: Tensor, params: Tensor, description: str, dtype: torch.dtype, factor: float
) -> Tensor:
    """Its gradients are multiplied by `factor`."""
    if not len(x):
        return _features(x, params, description, dtype, factor)
    return _committed(description, x, dtype, "features").features((x, params))


def _gradient(x: Tensor, params: Tensor, _: Tensor, __: str, of_table: bool, ___: float) -> Tensor:
    return x.new_zeros(params.shape if of_table else x.shape)


@torch.library.custom_op("fusedmlp::encode_backward", mutates_args=())
def encode_backward(
    x: Tensor, params: Tensor, upstream: Tensor, description: str, of_table: bool, factor: float
) -> Tensor:
    tensors = x, params, upstream
    if not len(x):
        return _gradient(*tensors, description, of_table, factor)
    kernels = _committed(description, x, upstream.dtype, "table" if of_table else "input")
    if not of_table:
        return kernels.input_gradient(tensors).mul_(factor)
    kernels.add_table_gradient(tensors, sums := params.new_zeros(params.shape), factor)
    return sums


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, params, ctx.description, _, ctx.factor = inputs
    ctx.save_for_backward(x, params)


def _differentiate(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    x, params = ctx.saved_tensors
    layout, size = _layout(ctx.description)
    has_table = not size or any(part.levels for part in layout.parts)  # an empty one counts
    gradient = partial(encode_backward, x, params, upstream, ctx.description)
    of_x = gradient(False, ctx.factor) if ctx.needs_input_grad[0] else None
    of_table = gradient(True, ctx.factor) if ctx.needs_input_grad[1] and has_table else None
    return of_x, of_table, None, None, None


@torch.library.custom_op("fusedmlp::rescale", mutates_args=())
def rescale(tensor: Tensor, value: float, gradient: float) -> Tensor:
    """Multiplies the value by one factor, and its gradient by the other."""
    return tensor * value


def _keep_factors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.value, ctx.gradient = inputs


encode.register_fake(_features)
encode_backward.register_fake(_gradient)
encode.register_autograd(_differentiate, setup_context=_keep)
rescale.register_fake(lambda tensor, value, gradient: tensor * value)
rescale.register_autograd(
    lambda ctx, given: (rescale(given, ctx.gradient, ctx.value), None, None),
    setup_context=_keep_factors,
)
