"""The three modules, with tiny-cuda-nn's arguments, attributes and one flat parameter."""

import copy
import gc
import math
import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from fusedmlp import compat, resources
from fusedmlp.errors import InputError
from fusedmlp.tcnn import configs, tracing
from fusedmlp.tcnn.running import Runner
from fusedmlp.wording import byte_size

_FORMAT_VERSION = 1  # of a pickled module
_CHUNK = 2**24  # of start values, which are drawn on the host


def free_temporary_memory() -> None:
    """All memory here is PyTorch's, so this hands back what its allocator has cached."""
    gc.collect()
    torch.cuda.empty_cache()


def supports_jit_fusion() -> bool:
    """`jit_fusion` may be set, and changes nothing."""
    return False


class Module(nn.Module):
    """`params` holds the network's matrices, and then the encoding's tables."""

    def __init__(
        self, inputs: Any, outputs: Any, configured: dict[str, Any], seed: Any, dtype: Any
    ) -> None:
        super().__init__()
        if dtype not in (None, torch.float16, torch.float32):
            raise InputError(f"dtype must be torch.float16 or torch.float32, not {dtype!r:.40}")
        self.n_input_dims = configs.whole(inputs, "n_input_dims")
        has_network = "network_config" in configured
        outputs = configs.whole(outputs, "n_output_dims") if has_network else None
        for name, config in configured.items():
            setattr(self, name, config)
        encoding = configured.get("encoding_config", {"otype": "Identity"})
        arguments = self.n_input_dims, outputs, encoding, configured.get("network_config")
        self._runner = Runner(*configs.describe(*arguments), outputs)
        self._arguments = copy.deepcopy(arguments)  # the caller may go on to change a config
        self.n_output_dims: int = outputs or self._runner.layout.columns
        self.seed, self.dtype = seed, dtype or torch.float16
        self.loss_scale = 128.0 if self.dtype == torch.float16 else 1.0
        self.jit_fusion = False
        self.params = nn.Parameter(
            _start_values(self._runner, configs.whole(seed, "seed", 0, 2**32))
        )

    def forward(self, x: Tensor) -> Tensor:
        # Under fusedmlp.compile this runs between two graphs, and keeps its second derivatives.
        if torch.compiler.is_dynamo_compiling() and not compat.backend_finds_chains():
            return tracing.run(self._runner, *self._checked(x), self.dtype, self.loss_scale)
        return compat.hidden_from_dynamo(Module._eagerly)(self, x)

    def _eagerly(self, x: Tensor) -> Tensor:
        return self._runner(*self._checked(x), self.dtype, self.loss_scale)

    def _checked(self, x: Tensor) -> tuple[Tensor, Tensor]:
        params, inputs, size = self.params, self._runner.layout.inputs, self._runner.size
        if not isinstance(x, Tensor) or x.dim() != 2 or x.shape[1] != inputs:
            given = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise InputError(f"the input must be a tensor of [rows, {inputs}], not {given}")
        if params.shape != (size,):
            raise InputError(f"params has {params.numel():,} values, and the module needs {size:,}")
        if x.device != params.device:
            if not (x.is_cpu and params.is_cuda):
                raise InputError(f"the input is on {x.device}, and params on {params.device}")
            warnings.warn("fusedmlp.tcnn moves its input to the GPU, which is slow", stacklevel=2)
            x = x.to(params.device)
        return x.float(), params.float()

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "format_version": _FORMAT_VERSION}
        del state["_runner"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "format_version" not in state:
            raise InputError("tiny-cuda-nn pickled this module whole: save its state_dict() there")
        if state.pop("format_version") > _FORMAT_VERSION:
            raise InputError("this module was pickled by a newer fusedmlp")
        super().__setstate__(state)
        self._runner = Runner(*configs.describe(*self._arguments), self._arguments[1])

    def extra_repr(self) -> str:
        names = "n_input_dims n_output_dims seed dtype encoding_config network_config"
        return ", ".join(f"{x}={getattr(self, x)}" for x in names.split() if hasattr(self, x))


class Encoding(Module):
    """From `[rows, n_input_dims]` to `[rows, n_output_dims]` features, by default in fp16."""

    def __init__(
        self,
        n_input_dims: int,
        encoding_config: Any,
        seed: int = 1337,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(n_input_dims, None, {"encoding_config": encoding_config}, seed, dtype)


class Network(Module):
    """An MLP without biases. Its input is padded with ones to a multiple of 16."""

    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        network_config: Any,
        seed: int = 1337,
        dtype: torch.dtype | None = None,
    ) -> None:
        configured = {"network_config": network_config}
        super().__init__(n_input_dims, n_output_dims, configured, seed, dtype)


class NetworkWithInputEncoding(Module):
    """An encoding, and an MLP on its features."""

    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        encoding_config: Any,
        network_config: Any,
        seed: int = 1337,
        dtype: torch.dtype | None = None,
    ) -> None:
        configured = {"encoding_config": encoding_config, "network_config": network_config}
        super().__init__(n_input_dims, n_output_dims, configured, seed, dtype)


def _start_values(runner: Runner, seed: int) -> Tensor:
    """Uniform, and the same on every device. PyTorch's own generator is left alone."""
    device, room = "cpu", resources.available_host_bytes()
    if torch.cuda.is_available():
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        device, room = "cuda", torch.cuda.mem_get_info()[0] + cached
    if room is not None and 4 * runner.size > room:
        raise InputError(
            f"{runner.size:,} parameters need {byte_size(4 * runner.size)}, and the {device} "
            f"device has {byte_size(room)} free"
        )
    layers, bounds = runner.chain.layers if runner.chain else (), []
    siren = len(layers) > 1 and layers[0].activation.name == "sine"
    for index, layer in enumerate(layers):
        fans = layer.inputs + (0 if siren else layer.outputs)
        bounds.append(30 / layer.inputs if siren and not index else math.sqrt(6 / fans))
    sizes = [layer.inputs * layer.outputs for layer in layers]
    values = torch.empty(runner.size, dtype=torch.float32, device=device)
    generator = torch.Generator().manual_seed(seed)
    parts = values.split([*sizes, runner.size - sum(sizes)])
    for part, bound in zip(parts, [*bounds, 1e-4], strict=True):
        for chunk in part.split(_CHUNK):
            drawn = torch.empty_like(chunk, device="cpu")
            chunk.copy_(drawn.uniform_(-bound, bound, generator=generator))
    return values


# `import tinycudann.modules` runs this file again, and must get the same classes.
sys.modules[__name__] = sys.modules.get("fusedmlp.tcnn.modules", sys.modules[__name__])
