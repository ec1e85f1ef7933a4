"""A small launch that lays a chain's weights out for their products, anew on every call.

With many rows it pays to pad, cast and split each weight once, and not once for each tile of rows.
A packed Linear is, in the workspace:

    [ planes × n_span × packed_stride, in the operands' dtype | bias: n_span | scales: n_span ]

The last two are in fp32. Padding is zero, so that a product needs no masks.
"""

from dataclasses import replace

import triton
import triton.language as tl

from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.jit.matmul import planes, right_operand
from fusedmlp.kernels.jit.memory import Parameters, address, static, weight_and_bias
from fusedmlp.kernels.ops.launchers import Launcher, profiler_name
from fusedmlp.kernels.planning.specs import ForwardSpec
from fusedmlp.kernels.planning.tilings import Configuration

_UNITS = tl.constexpr(16)  # for each program


@triton.jit
def pack_units(
    parameters: Parameters, it: tl.tensor, n: tl.tensor, LINEAR: tl.constexpr, META: tl.constexpr
) -> None:
    ADVANCE: tl.constexpr = LINEAR.advance
    offs_n = n + tl.arange(0, _UNITS)[:, None]
    offs_k = tl.arange(0, triton.next_power_of_2(LINEAR.packed_stride))[None, :]
    given_ptr = address(parameters, it, LINEAR.weight, ADVANCE, META)
    mask = (offs_n < LINEAR.outputs) & (offs_k < LINEAR.inputs)
    at = offs_k * LINEAR.outputs + offs_n if LINEAR.transposed else offs_n * LINEAR.inputs + offs_k
    weight = tl.load(given_ptr + at, mask=mask, other=0.0)
    if META.scaled:
        packed, scale = right_operand(weight, 1, META)
    else:
        packed = planes(weight, META)

    w_ptr, b_ptr = weight_and_bias(parameters, it, LINEAR, META)
    w_ptrs = w_ptr + offs_n * LINEAR.packed_stride + offs_k
    for plane in tl.static_range(static(META.planes)):
        tl.store(w_ptrs + plane * LINEAR.packed_plane, packed[plane], offs_k < LINEAR.packed_stride)
    if LINEAR.bias >= 0:
        given_ptr = address(parameters, it, LINEAR.bias, ADVANCE, META)
        bias = tl.load(given_ptr + offs_n, mask=offs_n < LINEAR.outputs, other=0.0)
        tl.store(b_ptr + offs_n, bias.to(META.dtype))
    if META.scaled:
        tl.store(b_ptr + LINEAR.n_span + offs_n, scale)


@triton.jit(do_not_specialize=["rows"], repr=profiler_name("pack"))
def pack_kernel(
    workspace_ptr: tl.tensor,
    table_ptr: tl.tensor,
    arguments: tl.tuple,
    rows: tl.int64,
    SPEC: tl.constexpr,  # a ForwardSpec, which also decides what the arguments are
    META: tl.constexpr,
) -> None:
    """The grid is (groups of units, iterations of a loop)."""
    parameters = Parameters(arguments, table_ptr, workspace_ptr)
    n, it = tl.program_id(0) * _UNITS, tl.program_id(1)
    for i in tl.static_range(len(SPEC.loops)):
        for j in tl.static_range(len(SPEC.loops[i].body)):
            if SPEC.loops[i].body[j].packed >= 0:  # noqa: SIM102 (this one is decided when compiling)
                if (it < SPEC.loops[i].iterations) & (n < SPEC.loops[i].body[j].n_span):
                    pack_units(parameters, it, n, static(SPEC.loops[i].body[j]), META)


class Pack(Launcher):
    def __init__(self, call: Call, configuration: Configuration, spec: ForwardSpec) -> None:
        super().__init__(call, replace(configuration.forward, warps=4), configuration.split_fp32)
        if call.chain.members:
            raise NotImplementedError("an ensemble's weights cannot be packed")
        widest = max(linear.n_span for loop in spec.loops for linear in loop.body)
        self.grid = widest // _UNITS.value, max(loop.iterations for loop in spec.loops), 1
        self.prepare(pack_kernel, (self.operand_dtype,), spec)
