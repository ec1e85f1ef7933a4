"""Chains and calls as constants, since neither Dynamo nor an operator passes objects along.

Nothing here names a field, so whatever kernels/chain.py gains is carried without a change.
"""

import hashlib
import json
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from fusedmlp.kernels import chain
from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.planning import buffers
from fusedmlp.trust.verdicts import source_digest


def flattened(value: Any) -> Any:
    """Nested tuples, each with the name of its class in front. torch.compile can trace this."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if value is None or isinstance(value, str):
        return value
    if isinstance(value, (bool, int, float, torch.SymInt, torch.SymFloat)):
        return guard_scalar(value)
    if isinstance(value, torch.dtype):
        return "dtype", str(value).removeprefix("torch.")
    kind: Any = type(value)
    parts = value if kind is tuple else [getattr(value, name) for name in kind.__match_args__]
    return (kind.__name__, *[flattened(part) for part in parts])


def rebuilt(value: Any) -> Any:
    if not isinstance(value, (tuple, list)):
        return value
    name, *parts = map(rebuilt, value)
    if name == "dtype":
        return getattr(torch, *parts)
    return tuple(parts) if name == "tuple" else getattr(chain, name)(*parts)


def encode(call: Call) -> str:
    """An operator's description. TF32 is left out, as it is read when the operator runs."""
    return json.dumps([_digest(call), flattened(replace(call, tf32=False))])


@lru_cache(maxsize=256)
def decode(description: str) -> Call:
    digest, flat = json.loads(description)
    if digest != _digest(call := rebuilt(flat)):
        raise RuntimeError(
            "this graph was compiled by another version of fusedmlp: compile it anew"
        )
    return call


def _digest(call: Call) -> str:
    """PyTorch's compile cache outlives an upgrade, and its graphs hold our sizes and offsets."""
    training = buffers.training_layout(call.generic) if call.training else None
    sizes = training and (training.saved_columns, training.gradients)
    source = source_digest("kernels", "execution", "dispatch")
    return hashlib.sha256(f"{source} {sizes}".encode()).hexdigest()[:16]
