"""The ways in which a layer takes a tensor from outside its chain."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from fusedmlp.graph import spellings
from fusedmlp.graph.nodes import arguments, operation, same_sizes, tensor, value
from fusedmlp.graph.spellings import Normalisation, Product
from fusedmlp.kernels.chain import Affine


@dataclass(frozen=True)
class Given:
    """The tensor for one of a step's slots."""

    node: fx.Node
    kept: bool = True  # eager's backward reads it too, so no program that works overwrites it
    less: fx.Node | None = None  # it is the difference of the two
    per_row: bool = False


@dataclass(frozen=True)
class Dropout:
    """Its mask is drawn where the node stood, so that all draws keep their order."""

    node: fx.Node
    p: Any
    inplace: bool


def dropout(node: fx.Node, z: fx.Node) -> Dropout | None:
    given = arguments(node, "input", p=0.5, training=True, inplace=False)
    if operation(node) != "dropout" or not given or given["input"] is not z:
        return None
    plain = given["training"] is True and isinstance(given["inplace"], bool)
    if plain and spellings.is_constant(given["p"]) and value(z).is_contiguous():
        return Dropout(node, given["p"], given["inplace"])
    return None


def batch_norm(node: fx.Node, z: fx.Node, of: Product) -> Normalisation | None:
    """In eval mode, and over the layer's outputs: those are on axis 1."""
    options = {"weight": None, "bias": None, "training": False, "momentum": 0.1, "eps": 1e-5}
    given = arguments(node, "input", "running_mean", "running_var", **options)
    if operation(node) != "batch_norm" or not given or given["input"] is not z:
        return None
    if given["training"] is not False or not (of.channels_first or value(z).dim() == 2):
        return None
    scale, shift, *statistics = (
        given[k] for k in ("weight", "bias", "running_mean", "running_var")
    )
    own = [each for each in (scale, shift) if each is not None] + statistics
    eps = spellings.constant(given["eps"])
    if not eps or not all(spellings.is_bias(each, of, z) and each is not z for each in own):
        return None
    return Affine(scale is not None, shift is not None, eps), own


def mixture(z: fx.Node, readers: Sequence[fx.Node]) -> tuple[Any, Any, list[fx.Node]] | None:
    """u and v in `z * u + (1 - z) * v`, and its nodes."""
    for first, rest in (readers, readers[::-1]) if len(readers) == 2 else ():
        if not _is_one_less(rest, z) or len(rest.users) != 1 or len(first.users) != 1:
            continue
        (second,), (total,) = rest.users, first.users
        own = sorted([first, rest, second, total])
        plain = list(second.users) == [total] and not any(operation(x).endswith("_") for x in own)
        if plain and spellings.added(total, first) is second:
            return spellings.multiplier(first, z), spellings.multiplier(second, rest), own
    return None


def _is_one_less(node: fx.Node, z: fx.Node) -> bool:
    forms = (("sub", (1, z)), ("rsub", (z, 1)))
    return not node.kwargs and (operation(node), node.args) in forms


def fits(other: Any, z: fx.Node, product: fx.Node) -> bool:
    """Whether it is a tensor in the product's dtype that leaves the shape of `z` as it is."""
    own, like = tensor(other), value(z)
    if own is None or (own.dtype, own.device) != (value(product).dtype, like.device):
        return False
    pairs = zip(own.shape[::-1], like.shape[::-1], strict=False)
    broadcasts = all(same_sizes([a], [b]) or same_sizes([a], [1]) for a, b in pairs)
    return broadcasts and own.dim() <= like.dim()
