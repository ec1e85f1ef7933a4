"""tiny-cuda-nn's PyTorch interface, with nothing to build. See docs/reference/tiny-cuda-nn.md."""

from fusedmlp.tcnn.modules import (
    Encoding,
    Network,
    NetworkWithInputEncoding,
    free_temporary_memory,
    supports_jit_fusion,
)

__all__ = [
    "Encoding",
    "Network",
    "NetworkWithInputEncoding",
    "free_temporary_memory",
    "supports_jit_fusion",
]
