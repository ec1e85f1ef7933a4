"""The device's own rates of arithmetic and of memory traffic, and each result's share of them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from fusedmlp.compat import is_out_of_memory
from fusedmlp.errors import InputError
from fusedmlp.latency.cases import DEFAULT_SECONDS, Case, case_of, element_bytes
from fusedmlp.latency.environment import resolve_dtype
from fusedmlp.latency.records import Ceiling, Result
from fusedmlp.timing import Call, time_calls
from fusedmlp.wording import byte_size

_MATRIX_SIDES = (256, 512, 1024, 2048, 4096, 8192)
# Far past any last-level cache.
_COPY_BYTES = {"cpu": 2**28, "cuda": 2**30}
# A product this long has reached its rate, and the next one would take eight times as long.
_LONG_ENOUGH_US = 20_000


def measure_ceiling(dtype: str, device: torch.device, seconds: float = DEFAULT_SECONDS) -> Ceiling:
    try:
        return _measure(dtype, device, seconds)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        needed = byte_size(2 * _COPY_BYTES[device.type])
        raise InputError(f"measuring the ceilings needs {needed} free on {device}") from None


def _measure(dtype: str, device: torch.device, seconds: float) -> Ceiling:
    generator = torch.Generator(device).manual_seed(0)
    # Random data: tensor cores run faster on zeros than they ever will on real work.
    draw = partial(torch.randn, generator=generator, device=device, dtype=resolve_dtype(dtype))

    def microseconds(call: Call) -> float:
        (timing,) = time_calls([call], device, seconds)
        return timing.device_us or timing.median_us

    rates = []
    for side in _MATRIX_SIDES:
        left, right, out = draw(3, side, side)
        spent = microseconds(partial(torch.mm, left, right.T, out=out))  # the layout of a Linear
        rates.append(2 * side**3 / spent * 1e6)
        if spent > _LONG_ENOUGH_US:
            break
    del left, right, out
    size = _COPY_BYTES[device.type]
    source = draw(2**20 // element_bytes(dtype)).repeat(size // 2**20)
    spent = microseconds(partial(torch.empty_like(source).copy_, source))
    read_and_written = 2 * size / spent * 1e6
    return Ceiling(dtype=dtype, flops_per_second=max(rates), bytes_per_second=read_and_written)


def least_flops(case: Case) -> int:
    """The matrix work that any implementation must do. Recomputation earns nothing."""
    shape = case.shape
    # Backward has two products for each layer, but no gradient is asked for the input.
    per_row = 3 * shape.flops - 2 * shape.layers[0].macs if case.training else shape.flops
    return case.rows * per_row * (case.members or 1)


def least_bytes(case: Case) -> int:
    """Inputs and weights read once, outputs written once; in training, their gradients too."""
    passes = 2 if case.training else 1
    stored = case.rows * case.shape.sizes[0] + passes * case.parameters
    computed = passes * case.rows * case.shape.sizes[-1] * (case.members or 1)
    return stored * element_bytes(case.stored_dtype) + computed * element_bytes(case.dtype)


def with_shares(result: Result, ceilings: Sequence[Ceiling]) -> Result:
    ceiling = next((ceiling for ceiling in ceilings if ceiling.dtype == result.dtype), None)
    microseconds = result.device_us or result.median_us
    case = case_of(result)
    # The least work of a grid or a loss on derivatives depends on the method, so it gets no share.
    if ceiling is None or microseconds is None or case.order or case.grid:
        return result
    seconds = microseconds / 1e6
    return replace(
        result,
        matrix_share=float(f"{least_flops(case) / seconds / ceiling.flops_per_second:.4g}"),
        copy_share=float(f"{least_bytes(case) / seconds / ceiling.bytes_per_second:.4g}"),
    )
