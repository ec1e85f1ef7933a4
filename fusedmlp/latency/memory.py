"""How much memory a step takes, and whether there is that much."""

import itertools
import os

import torch
from torch.autograd.profiler import profile

from fusedmlp.latency.cases import Case, element_bytes
from fusedmlp.resources import available_host_bytes
from fusedmlp.timing import Call
from fusedmlp.wording import byte_size


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most that tensors made by one call hold at a time; weights and inputs exist before."""
    if device.type == "cuda":
        peaks = []
        for _ in range(2):  # one of them may be a call that is compared with float64
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
            call()
            peaks.append(torch.cuda.max_memory_allocated(device) - before)
        return min(peaks)
    # The CPU allocator keeps no statistics, but it tells the profiler of every block.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs every start and stop to stderr
    with profile(profile_memory=True, use_kineto=True) as profiler:
        call()
    assert profiler.kineto_results
    events = sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(changes, initial=0))


def require_host_memory(case: Case, device: torch.device) -> None:
    """Raise MemoryError if the case cannot fit. Linux would grant the memory, then kill us."""
    # The network is drawn on the CPU in float32. There it also has a float64 twin and a copy for
    # each variant, and training gives each of those gradients.
    needed = case.parameters * 8
    if device.type == "cpu":
        sizes = case.shape.sizes
        per_row = sizes[0] + 2 * max(sizes[1:]) + sizes[-1]
        # Each derivative keeps about four times the tensors of the one before.
        per_row += 4**case.order * sum(sizes[1:]) + sizes[-1] if case.training else 0
        per_row += 2048 * 2**case.order * case.grid  # 128 corners, with indices of 64 bits
        needed *= 10 if case.training else 3
        needed += case.rows * per_row * element_bytes(case.stored_dtype)
    elif case.rows * max(case.shape.sizes) >= 2**60:
        raise MemoryError  # PyTorch would call this an overflow
    available = available_host_bytes()
    if available is not None and needed > available:
        raise MemoryError(f"needs about {byte_size(needed)}, with {byte_size(available)} free")
