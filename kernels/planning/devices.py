"""The facts about a device that planning needs."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import torch

# Shared memory that one program may use, by architecture.
SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99}
TENSOR_MEMORY_COLUMNS = 512


@dataclass(frozen=True)
class Device:
    name: str
    architecture: int  # 90 for sm_90
    multiprocessors: int
    shared_memory: int
    # An absent device takes CPU tensors and launches nothing: it is for the compiler and for
    # timing the host.
    kind: Literal["gpu", "interpreter", "absent"]
    index: int = -1

    @property
    def has_tensor_memory(self) -> bool:
        """Triton keeps accumulators there, for tiles of 64 rows or more."""
        return 100 <= self.architecture < 120

    @property
    def multiplies_in_registers(self) -> bool:
        """With mma.sync, for which each warp loads its operands, the weights too."""
        return self.architecture != 90 and not self.has_tensor_memory

    @property
    def tensors(self) -> torch.device:
        return torch.device("cuda", self.index) if self.kind == "gpu" else torch.device("cpu")


@cache
def gpu(index: int) -> Device:
    facts = torch.cuda.get_device_properties(index)
    return Device(
        facts.name,
        facts.major * 10 + facts.minor,
        facts.multi_processor_count,
        getattr(facts, "shared_memory_per_block_optin", 0),  # ROCm lacks it
        "gpu",
        index,
    )


def absent(architecture: int) -> Device:
    return Device(
        f"sm_{architecture}", architecture, 1, SHARED_KB.get(architecture, 99) * 1024, "absent"
    )


# It gets an H100's configurations.
INTERPRETER = replace(absent(90), name="Triton's interpreter", kind="interpreter")
