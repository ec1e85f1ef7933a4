"""Counting the parameters of any module."""

from collections.abc import Hashable

import torch
from torch import nn

from fusedmlp.counting import layers
from fusedmlp.counting.layers import Entry, packed
from fusedmlp.errors import InputError
from fusedmlp.shapes.tally import Count, Kind

_CLASSES: dict[Kind, tuple[type[nn.Module], ...]] = {
    "dense": (nn.Linear, nn.Bilinear, nn.MultiheadAttention),
    "convolution": (
        *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
        *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    ),
    "embedding": (nn.Embedding, nn.EmbeddingBag),
}


def count(model: nn.Module) -> Count:
    """The parameters of `model`, split into dense, convolution, embedding and other.

    Tied weights count once and buffers not at all. No values are read, so a model on the meta
    device works too.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"count takes an nn.Module, not {type(model).__name__}; "
            "for a list of sizes, use Shape(sizes).parameters"
        )
    modules = dict(model.named_modules())
    entries, buffers = [], []
    for path, module in modules.items():
        if any(hasattr(module, name) for name in layers.PACKED_ATTRIBUTES):
            raise packed(path or "the model")
        for name, tensor in module.named_parameters(path, recurse=False):
            if nn.parameter.is_lazy(tensor):
                raise InputError(f"{name} has no size yet; run the lazy model once, then count it")
            entries.append(entry_of(name, tensor))
        held = module.named_buffers(path, recurse=False)
        buffers += [entry_of(*pair) for pair in held if not nn.parameter.is_lazy(pair[1])]
    scales = layers.scale_names(entries + buffers)
    entries += [one for one in buffers if one.one_byte]  # a quantised weight takes no gradient
    entries = [entry for entry in entries if entry.name not in scales]
    return layers.tally_entries(entries, lambda name, _: _kind(modules.get(name)))


def entry_of(name: str, tensor: torch.Tensor, *, loose: bool = False) -> Entry:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if getattr(tensor, "quant_state", None) is not None:  # bitsandbytes packs into any dtype
        raise packed(name)
    return Entry(name, tuple(tensor.shape), _memory_of(tensor), dtype, loose, tensor.detach)


def _memory_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors over the same elements, such as a weight and its transpose."""
    if tensor.layout != torch.strided or type(tensor) not in (torch.Tensor, nn.Parameter):
        return tensor  # hashed by identity
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    # The storage object, since every address on the meta device is zero.
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.numel(), reach


def _kind(module: nn.Module | None) -> Kind:
    # A TorchScript module keeps only the name of its class.
    name = getattr(module, "original_name", type(module).__name__)
    if name == "Conv1D":  # Hugging Face's transposed Linear, in GPT-2
        return "dense"
    scripted = getattr(nn, name, None) if isinstance(module, torch.jit.ScriptModule) else None
    for kind, classes in _CLASSES.items():
        if issubclass(scripted or type(module), classes):
            return kind
    return "other"
