"""What a transformer's shape costs in time, built from PyTorch's own layers with random weights."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusedmlp.errors import InputError
from fusedmlp.latency import environment
from fusedmlp.latency.cases import DEFAULT_SECONDS
from fusedmlp.resources import available_host_bytes
from fusedmlp.shapes.transformer import Transformer
from fusedmlp.timing import Call, time_calls
from fusedmlp.wording import byte_size

_NARROWEST_HEAD, _WIDEST_HEAD = 4, 64
Cache = tuple[Tensor, Tensor]  # keys and values, each [1, key-value heads, context, head width]


def time_transformers(
    models: Sequence[Transformer], context: int, dtype_name: str, device_name: str | None
) -> dict[str, Any]:
    """Median microseconds for each token. All are timed in turns, so all are in memory together."""
    dtype, device = environment.resolve_dtype(dtype_name), environment.resolve_device(device_name)
    weights = sum(model.parameters + 2 * model.layers * context * model.width for model in models)
    per_token = max(model.vocabulary + 3 * model.hidden_units + 6 * model.width for model in models)
    # Each is drawn in float32 before it takes its dtype.
    drawn = 4 * max(model.parameters for model in models) if dtype != torch.float32 else 0
    require_memory("--measure", drawn + (weights + context * per_token) * dtype.itemsize, device)
    with torch.random.fork_rng(devices=[]), torch.inference_mode():
        calls = [call for model in models for call in _calls(model, context, dtype, device)]
        medians = (timing.median_us for timing in time_calls(calls, device, DEFAULT_SECONDS))
    return {
        "context": context,
        "dtype": environment.dtype_name(dtype),
        "environment": asdict(environment.describe_environment(device)),
        "times": [
            {
                "layers": model.layers,
                "width": model.width,
                "next_token_layers_us": next(medians),
                "next_token_us": next(medians),
                "sequence_us": round(next(medians) / context, 3),
            }
            for model in models
        ],
    }


def _calls(
    model: Transformer, context: int, dtype: torch.dtype, device: torch.device
) -> tuple[Call, Call, Call]:
    with device:
        keys = model.attention_widths[1]
        head_width = model.head_width or math.gcd(keys, _WIDEST_HEAD)
        network = Network(model, head_width).to(dtype)
        tokens = torch.randint(model.vocabulary, (1, context))
        x = torch.randn(1, 1, model.width, dtype=dtype)
        size = (2, 1, keys // head_width, context, head_width)
        caches = [tuple(torch.randn(size, dtype=dtype)) for _ in range(model.layers)]
    return (
        partial(network.run_layers, x, caches),
        partial(network, tokens[:, -1:], caches),
        partial(network, tokens),
    )


def require_memory(option: str, needed: int, device: torch.device) -> None:
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_host_bytes()
    if free is not None and needed > free:
        raise InputError(
            f"{option} needs about {byte_size(needed)}, with {byte_size(free)} free; "
            "give fewer --depths, a shorter --context or a smaller model"
        )


def common_head_width(models: Sequence[Transformer]) -> int | None:
    """One for all, or the heads would differ along with the shape. None if it would be tiny."""
    if len(models) == 1 and models[0].heads:
        return models[0].attention_widths[0] // models[0].heads
    width = math.gcd(_WIDEST_HEAD, *(model.attention_widths[1] for model in models))
    return width if width >= _NARROWEST_HEAD else None


def _norm(model: Transformer) -> nn.Module:
    return (nn.LayerNorm if model.norm_bias else nn.RMSNorm)(model.width)


class Block(nn.Module):
    def __init__(self, model: Transformer, head_width: int | None) -> None:
        super().__init__()
        queries, keys = model.attention_widths
        self.widths, self.head_width = [queries, keys, keys], head_width or keys
        self.gated = model.gated
        self.attention_norm, self.mlp_norm = _norm(model), _norm(model)
        self.qkv = nn.Linear(model.width, queries + 2 * keys, model.attention_bias)
        self.out = nn.Linear(queries, model.width, model.attention_bias)
        self.up = nn.Linear(model.width, (1 + model.gated) * model.hidden_units, model.mlp_bias)
        self.down = nn.Linear(model.hidden_units, model.width, model.mlp_bias)

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).split(self.widths, dim=-1)
        q, k, v = (part.unflatten(-1, (-1, self.head_width)).transpose(1, 2) for part in parts)
        if cache is not None:  # the new token takes the last place
            cache[0][:, :, -1:], cache[1][:, :, -1:] = k, v
            k, v = cache
        mixed = F.scaled_dot_product_attention(
            q, k, v, is_causal=cache is None, enable_gqa=q.shape[1] != k.shape[1]
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        hidden = self.up(self.mlp_norm(x))
        if not self.gated:
            return x + self.down(F.gelu(hidden))
        gate, value = hidden.chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * value)


class Network(nn.Module):
    """A causal language model with exactly the parameters that `model` counts."""

    def __init__(self, model: Transformer, head_width: int | None = None) -> None:
        super().__init__()
        self.tokens = nn.Embedding(model.vocabulary, model.width)
        self.positions = nn.Embedding(model.positions, model.width) if model.positions else None
        self.blocks = nn.ModuleList(Block(model, head_width) for _ in range(model.layers))
        self.norm = _norm(model)
        self.head = nn.Linear(model.width, model.vocabulary, bias=False)
        if model.tied:
            self.head.weight = self.tokens.weight

    def run_layers(self, x: Tensor, caches: Sequence[Cache] | None = None) -> Tensor:
        for place, block in enumerate(self.blocks):
            x = block(x, caches[place] if caches else None)
        return x

    def forward(self, tokens: Tensor, caches: Sequence[Cache] | None = None) -> Tensor:
        x = self.tokens(tokens)
        if self.positions is not None:
            end = caches[0][0].shape[2] if caches else tokens.shape[1]
            x = x + self.positions.weight[end - tokens.shape[1] : end]
        return self.head(self.norm(self.run_layers(x, caches)))
