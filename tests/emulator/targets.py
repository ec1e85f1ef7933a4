"""The GPUs that can be stood in for, and the choices of a run."""

from dataclasses import dataclass

from tests.emulator.isa import Kind


@dataclass(frozen=True)
class Target:
    shared_bytes: int  # that one block may use
    # Its tensor cores, from Khattak and Mikaitis 2025: see core/tensor_core.h.
    block_half: int
    block_tf32: int
    extra_bits: int


TARGETS = {
    80: Target(163 * 1024, 8, 4, 1),
    86: Target(99 * 1024, 8, 4, 1),
    89: Target(99 * 1024, 8, 4, 1),
    90: Target(227 * 1024, 16, 8, 2),
    120: Target(99 * 1024, 16, 8, 2),
}


@dataclass(frozen=True)
class Options:
    hardware_sums: bool = True  # else a tensor core sums exactly, and rounds to nearest once
    approximation_ulps: int = 0  # the largest error added to rcp.approx, div.full and their like
    # Hazards that are recorded and not raised. Triton 3.6 has this one in every pipelined wgmma.
    tolerated: frozenset[Kind] = frozenset({Kind.UNFENCED_COPY})
    most_instructions: int = 2 * 10**9  # of all warps, after which a launch counts as endless
