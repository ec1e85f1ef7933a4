"""The emulator agrees with PyTorch on ordinary kernels, and catches every planted fault."""

import re
from collections.abc import Callable
from typing import Any

import pytest
import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F
from triton.runtime.errors import OutOfResources

from tests.emulator import driver
from tests.emulator import plain_kernels as kernels
from tests.emulator.errors import Fault
from tests.emulator.isa import Kind

pytestmark = pytest.mark.emulated
both = pytest.mark.parametrize("architecture", [80, 90])
HALVES = [torch.float16, torch.bfloat16]


def matmul(
    a: Tensor, b: Tensor, tile: tuple[int, ...] = (64, 64, 32), precision: str = "tf32", **how: int
) -> Tensor:
    c = torch.full((len(a), b.shape[1]), torch.nan)
    grid = -(-c.shape[0] // tile[0]), -(-c.shape[1] // tile[1])
    sizes = (*c.shape, len(b))
    kernels.matmul_kernel[grid](a, b, c, sizes, a.stride(), b.stride(), *tile, precision, **how)
    return c


def integers(*shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
    return torch.randint(-8, 9, shape).to(dtype)


def mapped(x: Tensor, dtype: torch.dtype, function: Any = None) -> Tensor:
    y = torch.empty_like(x, dtype=dtype)
    kernels.map_kernel[(len(x) // 1024,)](x, y, function)
    return y


def assert_same(got: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


# Results.


@both
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES, torch.int64])
@pytest.mark.parametrize("size", [3001, 4096])
@pytest.mark.exhaustive
def test_add(architecture: int, dtype: torch.dtype, size: int) -> None:
    x, y, z = ((100 * torch.randn(size)).to(dtype) for _ in range(3))
    with driver.gpu(architecture) as gpu:
        kernels.add_kernel[(4,)](x, y, z, size, 1024)
    assert_same(z, x + y)
    counters = gpu.records[0].counters
    assert counters["global_bytes_read"] == 2 * counters["global_bytes_written"] == 2 * x.nbytes
    assert counters["global_sectors_written"] >= x.nbytes / 32


@both
@pytest.mark.parametrize("columns", [781, 512])
@pytest.mark.exhaustive
def test_softmax(architecture: int, columns: int) -> None:
    x, y = 4 * torch.randn(9, columns), torch.empty(9, columns)
    with driver.gpu(architecture):
        kernels.softmax_kernel[(2,)](x, y, *x.shape, 1024)
    torch.testing.assert_close(y, x.softmax(1), rtol=1e-5, atol=0)


@both
@pytest.mark.parametrize(
    ("dtype", "tile", "transposed", "warps"),
    [
        (torch.float16, (128, 128, 64), "", 8),
        (torch.float16, (64, 64, 32), "a", 4),
        (torch.float16, (64, 16, 16), "", 4),
        (torch.float16, (64, 32, 16), "b", 4),
        (torch.bfloat16, (128, 32, 32), "ab", 4),
        (torch.bfloat16, (64, 32, 128), "", 4),
        (torch.float32, (64, 64, 32), "b", 4),
        (torch.float32, (64, 32, 16), "", 4),
    ],
)
@pytest.mark.exhaustive
def test_pipelined_matmul_is_exact_on_integers(
    architecture: int, dtype: torch.dtype, tile: tuple[int, ...], transposed: str, warps: int
) -> None:
    a = integers(272, 144, dtype=dtype).T if "a" in transposed else integers(144, 272, dtype=dtype)
    b = integers(80, 272, dtype=dtype).T if "b" in transposed else integers(272, 80, dtype=dtype)
    with driver.gpu(architecture) as gpu:
        assert_same(matmul(a, b, tile, num_warps=warps, num_stages=3), a.float() @ b.float())
    assert gpu.records[0].counters["wgmma" if architecture == 90 else "mma"]


@both
@pytest.mark.parametrize(
    ("precision", "least", "most"), [("tf32", 3e-4, 2e-3), ("tf32x3", 0, 1e-6), ("ieee", 0, 5e-7)]
)
@pytest.mark.exhaustive
def test_fp32_precisions(architecture: int, precision: str, least: float, most: float) -> None:
    a, b = torch.randn(70, 100), torch.randn(100, 50)
    with driver.gpu(architecture):
        c = matmul(a, b, (64, 32, 16), precision)
    exact = a.double() @ b.double()
    assert least < (c - exact).norm() / exact.norm() < most


def attention() -> tuple[Tensor, Tensor]:
    q, k, v, out = (torch.randn(256, 64).half() for _ in range(4))
    kernels.attention_kernel[(4,)](q, k, v, out, 256, 64, num_stages=3)
    return out, F.scaled_dot_product_attention(*(each.float()[None] for each in (q, k, v)))[0]


@both
def test_attention(architecture: int) -> None:
    with driver.gpu(architecture):
        got, expected = attention()
    torch.testing.assert_close(got.float(), expected, rtol=0, atol=1e-3)


@both
@pytest.mark.exhaustive
def test_layer_norm_with_atomics(architecture: int) -> None:
    x, y = torch.randn(7, 400).half(), torch.empty(7, 400)
    added, locked, lock = torch.zeros(400), torch.zeros(400), torch.zeros(1, dtype=torch.int32)
    with driver.gpu(architecture):
        kernels.layer_norm_kernel[(7,)](x, y, added, locked, lock, 400, 1e-5, 512)
    expected = F.layer_norm(x.float(), (400,))
    torch.testing.assert_close((y, added, locked), (expected, expected.sum(0), expected.sum(0)))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.exhaustive
def test_conversions_of_every_value_and_every_tie(dtype: torch.dtype) -> None:
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    ties = every.float() / 2 + every.roll(1).float() / 2
    noise = torch.randint(-(2**31), 2**31, (2**16,)).int().view(torch.float32)
    wide = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), noise])
    with driver.gpu(90):
        assert_same(mapped(every, torch.float32), every.float())
        assert_same(mapped(wide, dtype), wide.to(dtype))


@pytest.mark.parametrize("name", ["exp", "log", "erf", "sqrt", "floor"])
@pytest.mark.exhaustive
def test_functions(name: str) -> None:
    x = 3 * torch.randn(2048)
    with driver.gpu(80):
        y = mapped(x, torch.float32, getattr(tl, name))
    torch.testing.assert_close(y, getattr(torch, name)(x), rtol=2e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("architecture", "smallest_kept"), [(80, 2**-24), (90, 2**-25), (120, 2**-25)]
)
def test_tensor_cores_drop_small_terms_and_truncate(
    architecture: int, smallest_kept: float
) -> None:
    a, b = torch.zeros(64, 32, dtype=torch.bfloat16), torch.ones(32, 64, dtype=torch.bfloat16)
    a[:3, 0] = 1
    a[0, 1:5], a[1, 1:8], a[2, 1] = smallest_kept, 0.75 * smallest_kept, 1.5 * 2**-24
    with driver.gpu(architecture):
        assert matmul(a, b)[:3, 0].tolist() == [1 + 4 * smallest_kept, 1, 1]
    with driver.gpu(architecture, hardware_sums=False):
        assert_same(matmul(a, b), (a.double() @ b.double()).float())


# Planted faults.


def caught(kind: Kind, work: Callable[[], object], architecture: int = 80, **options: Any) -> None:
    with driver.gpu(architecture, **options), pytest.raises(Fault) as error:
        work()
    assert kind in error.value.kinds, error.value


def replacing(pattern: str, replacement: str) -> Callable[[str], str]:
    def rewrite(ptx: str) -> str:
        changed, count = re.subn(pattern, replacement, ptx)
        assert count, f"no {pattern} to plant a fault in"
        return changed

    return rewrite


def pipelined() -> Tensor:
    return matmul(integers(64, 256), integers(256, 64), num_stages=3)


def unpipelined() -> Tensor:
    return matmul(integers(64, 256), integers(256, 64), num_stages=1)


@pytest.mark.parametrize("short", range(3))
def test_one_element_too_far(short: int) -> None:
    tensors = [torch.zeros(1000 + (place != short)) for place in range(3)]
    caught(Kind.GLOBAL_BOUNDS, lambda: kernels.add_kernel[(1,)](*tensors, 1001, 1024))


def test_misaligned_vector() -> None:
    x, y = torch.zeros(600), torch.zeros(512)
    caught(Kind.MISALIGNED, lambda: kernels.promised_aligned_kernel[(1,)](x, y, 3))


def test_address_of_a_freed_tensor() -> None:
    with driver.gpu(80):
        compiled = kernels.overlapping_kernel[(1,)](torch.zeros(128))
        with pytest.raises(ValueError, match="not within any live"):
            compiled[1, 1, 1](torch.zeros(2**22).data_ptr())


def test_race_through_global_memory() -> None:
    x, scratch = torch.arange(128.0), torch.zeros(128)
    with driver.gpu(80):
        kernels.reverse_kernel[(1,)](x, scratch, True)
    assert_same(x, torch.arange(128.0).flip(0))
    caught(Kind.GLOBAL_RACE, lambda: kernels.reverse_kernel[(1,)](x, scratch, False))


def test_race_between_blocks() -> None:
    caught(Kind.GLOBAL_RACE, lambda: kernels.overlapping_kernel[(2,)](torch.zeros(128)))


def test_atomic_addition_races_with_another_blocks_store() -> None:
    caught(Kind.GLOBAL_RACE, lambda: kernels.clearing_kernel[(2,)](torch.ones(128)))


@pytest.mark.parametrize(
    ("kind", "architecture", "work", "pattern", "replacement"),
    [
        (Kind.SHARED_RACE, 80, unpipelined, r"bar\.sync\s+0;", ""),
        (Kind.SHARED_RACE, 90, pipelined, r"bar\.sync\s+0;", ""),
        (Kind.COPY_IN_FLIGHT, 80, pipelined, r"(cp\.async\.wait_group\s+)2", r"\g<1>3"),
        (Kind.COPY_IN_FLIGHT, 90, pipelined, r"cp\.async\.commit_group;", ""),
        (Kind.WGMMA_RESULT_IN_FLIGHT, 90, pipelined, r"(wgmma\.wait_group\S+) 0", r"\1 1"),
        (Kind.WGMMA_OPERAND_IN_FLIGHT, 90, pipelined, r"(wgmma\.wait_group\S+) 1", r"\1 2"),
        (
            Kind.WGMMA_OPERAND_IN_FLIGHT,
            90,
            attention,
            r"(wgmma.*\}, \{(%r\d+).*)",
            r"\1 not.b32 \2, \2;",
        ),
        (Kind.UNFENCED_STORE, 90, unpipelined, r"fence\.proxy\.async\S*;", ""),
        (Kind.SHARED_BOUNDS, 80, pipelined, r"(ldmatrix.*\[%r\d+)\]", r"\1+65536]"),
        (Kind.MISALIGNED, 80, pipelined, r"(ldmatrix.*\[%r\d+)\]", r"\1+8]"),
        (Kind.DIVERGENCE, 80, pipelined, r"bar\.sync", r"setp.eq.b32 %p1, %laneid, 0; @%p1 \g<0>"),
        (Kind.ENDLESS, 80, pipelined, r"\bret;", "again: bra again;"),
    ],
)
def test_fault_planted_in_ptx(
    kind: Kind, architecture: int, work: Callable[[], object], pattern: str, replacement: str
) -> None:
    caught(
        kind, work, architecture, rewrite=replacing(pattern, replacement), most_instructions=10**6
    )


def test_unfenced_copy_is_recorded() -> None:
    with driver.gpu(90, rewrite=lambda ptx: re.sub(r"fence\.proxy\S*;", "", ptx)) as gpu:
        pipelined()
    assert {finding.kind for finding in gpu.records[0].tolerated} == {Kind.UNFENCED_COPY}


def test_unwritten_shared_memory_is_nan() -> None:
    with driver.gpu(80, rewrite=replacing(r"(@%p\d+ )?st\.shared[^;]*;", "")) as gpu:
        assert unpipelined().isnan().all()
    assert gpu.records[0].counters["uninitialised_shared_bytes"]


@pytest.mark.exhaustive
def test_too_much_shared_memory() -> None:
    with driver.gpu(89), pytest.raises(OutOfResources):
        matmul(integers(64, 256), integers(256, 64), (64, 64, 128), num_stages=5)


def test_lanes_that_diverge_meet_again() -> None:
    detour = (
        r"{ .reg .pred odd; setp.lt.u32 odd, %laneid, 7; @odd bra away; back: \1 }\2 ret; "
        "away: bra back;"
    )
    a, b = integers(64, 256), integers(256, 64)
    with driver.gpu(80, rewrite=replacing(r"(?s)(bar\.sync\s+0;)(.*)\bret;", detour)):
        assert_same(matmul(a, b), a.float() @ b.float())


def test_bank_conflicts_are_counted() -> None:
    def conflicts(shift: int) -> int:
        probe = (
            f"{{ .reg .b32 at; shl.b32 at, %laneid, {shift}; add.s32 at, at, global_smem; "
            "ld.shared.b32 at, [at]; } ret;"
        )
        with driver.gpu(80, rewrite=replacing(r"\bret;", "bar.sync 0; " + probe)) as gpu:
            pipelined()
        return gpu.records[0].counters["bank_conflicts"]

    assert conflicts(7) - conflicts(2) == 4 * 31  # four warps, each with 32 words of one bank
