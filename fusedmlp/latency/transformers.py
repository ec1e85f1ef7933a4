"""What a transformer's shape costs in time, built from PyTorch's own layers with random weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusedmlp.errors import InputError
from fusedmlp.latency.cases import DEFAULT_SECONDS
from fusedmlp.resources import available_host_bytes
from fusedmlp.shapes.transformer import Transformer
from fusedmlp.timing import Call, time_calls
from fusedmlp.wording import byte_size

_WIDEST_HEAD = 64
Cache = tuple[Tensor, Tensor]  # keys and values, each [1, key-value heads, context, head width]


@dataclass(frozen=True)
class TokenTimes:
    """Median microseconds for each token."""

    next_token_layers_us: float  # one more token after a cached context, the layers alone
    next_token_us: float  # the same with the embeddings and the output matrix
    sequence_us: float  # the whole context in one call, divided by its length


def time_transformers(
    models: Sequence[Transformer],
    context: int,
    dtype: torch.dtype,
    device: torch.device,
    seconds: float = DEFAULT_SECONDS,
) -> list[TokenTimes]:
    """All are timed in turns, so all are in memory together."""
    if any(model.pooler for model in models):
        raise InputError("--measure times models that generate tokens, and BERT's design does not")
    _require_memory(models, context, dtype, device)
    with torch.random.fork_rng(devices=[]), torch.inference_mode():
        calls = [call for model in models for call in _calls(model, context, dtype, device)]
        medians = [timing.median_us for timing in time_calls(calls, device, seconds)]
    return [
        TokenTimes(layers, whole, round(sequence / context, 3))
        for layers, whole, sequence in zip(medians[::3], medians[1::3], medians[2::3], strict=True)
    ]


def _calls(
    model: Transformer, context: int, dtype: torch.dtype, device: torch.device
) -> tuple[Call, Call, Call]:
    with device:
        network = Network(model).to(dtype)
        tokens = torch.randint(model.vocabulary, (1, context))
        x = torch.randn(1, 1, model.width, dtype=dtype)
        size = (2, 1, _key_width(model) // _head_width(model), context, _head_width(model))
        caches = [tuple(torch.randn(size, dtype=dtype)) for _ in range(model.layers)]
    return (
        partial(network.run_layers, x, caches),
        partial(network, tokens[:, -1:], caches),
        partial(network, tokens),
    )


def _require_memory(
    models: Sequence[Transformer], context: int, dtype: torch.dtype, device: torch.device
) -> None:
    weights = sum(model.parameters + 2 * model.layers * context * model.width for model in models)
    per_token = max(model.vocabulary + 3 * model.hidden_units + 6 * model.width for model in models)
    # Each is drawn in float32 before it takes its dtype.
    needed = (weights + context * per_token) * dtype.itemsize
    needed += 4 * max(model.parameters for model in models) * (dtype != torch.float32)
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_host_bytes()
    if free is not None and needed > free:
        raise InputError(
            f"--measure needs about {byte_size(needed)}, with {byte_size(free)} free; "
            "give fewer --depths, a shorter --context or a smaller model"
        )


def _key_width(model: Transformer) -> int:
    return model.attention_widths[1]


def _head_width(model: Transformer) -> int:
    return model.head_width or math.gcd(_key_width(model), _WIDEST_HEAD)


def _norm(model: Transformer) -> nn.Module:
    return (nn.LayerNorm if model.norm_bias else nn.RMSNorm)(model.width)


class Block(nn.Module):
    def __init__(self, model: Transformer) -> None:
        super().__init__()
        queries, keys = model.attention_widths
        self.widths, self.head_width = [queries, keys, keys], _head_width(model)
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

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.tokens = nn.Embedding(model.vocabulary, model.width)
        self.positions = nn.Embedding(model.positions, model.width) if model.positions else None
        self.blocks = nn.ModuleList(Block(model) for _ in range(model.layers))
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
