"""The ways in which people write each part of a layer. Each function reads one node."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusedmlp.execution.activations import DEFAULTS
from fusedmlp.execution.reference import DEFAULT_EPS
from fusedmlp.graph import nodes
from fusedmlp.graph.nodes import arguments, operation, same_sizes, tensor, value
from fusedmlp.kernels.activations import GELUS
from fusedmlp.kernels.chain import Activation, Affine, Norm

# The keywords of their factors.
_MATMULS = {"matmul": "other", "linalg_matmul": "other", "mm": "mat2", "bmm": "mat2"}
_WITH_BIAS = {"addmm": ("mat1", "mat2"), "baddbmm": ("batch1", "batch2")}
# With members, in the first group: "ebi,eio->ebo", or "bi,eio->ebo" for a shared input.
_STACKED_EINSUM = re.compile(r"(\w?)(\w)(\w),(\w)(\w\w)->\4\2(\w)")
_EINSUM = re.compile(r"(\.\.\.|[a-zA-Z]*)([a-zA-Z]),([a-zA-Z]{2})->\1([a-zA-Z])")


@dataclass(frozen=True)
class Product:
    x: fx.Node
    weight: fx.Node
    transposed: bool  # the weight is [inputs, outputs]
    bias: fx.Node | None = None
    channels_first: bool = False  # a convolution of size 1, whose features are on axis 1

    @property
    def sizes(self) -> tuple[Any, Any]:
        """Inputs and outputs."""
        shape = value(self.weight).shape
        rows, columns = shape[1:] if self.members else shape[:2]
        return (rows, columns) if self.transposed else (columns, rows)

    @property
    def members(self) -> int:
        """Of a weight that is a stack of matrices. Otherwise 0."""
        shape = value(self.weight).shape
        return shape[0] if len(shape) == 3 and not self.channels_first else 0

    @property
    def kind(self) -> tuple[Any, ...]:
        """The layers of a chain agree in this."""
        return self.channels_first, self.members, nodes.is_mapped(self.weight)

    @property
    def read_transposed(self) -> bool:
        """The kernels read an ensemble's weight as it is stored."""
        return bool(self.members) and self.transposed and transposed_from(self.weight) is None


@dataclass(frozen=True)
class Factor:
    """A number that multiplies or divides every element. A node's is known only at run time."""

    by: float | fx.Node
    divides: bool = False


@dataclass(frozen=True)
class Nonlinearity:
    """An activation. A constant that changes from call to call, as when annealed, is a node."""

    name: str = "identity"
    constants: tuple[float | fx.Node, ...] = ()

    def settled(self) -> Activation:
        """With the present constants. Dynamo traces again when one changes."""
        return Activation(self.name, *map(constant, self.constants))


Formula = tuple[Nonlinearity, list[fx.Node]]  # with the nodes that it stands for
Normalisation = tuple[Norm | Affine, list[fx.Node]]  # with its parameters, by slot


def product(node: fx.Node) -> Product | None:
    """Rows times one matrix, or one for each member, and perhaps a bias."""
    found = any_product(node)
    if found is None or any(tensor(each) is None for each in (node, found.x, found.weight)):
        return None
    fits = found.bias is None or is_bias(found.bias, found, node)
    mapped = nodes.is_mapped(found.weight)
    if not fits or mapped != nodes.is_mapped(node):
        return None
    if found.members:
        leading = value(found.x).shape[:-2]
        rows = any(same_sizes(leading, each) for each in ([], [1], [found.members]))
        return found if rows and value(node).dim() == 3 and not mapped else None
    fits = not mapped if found.channels_first else value(found.weight).dim() == 2
    return found if fits else None


def any_product(node: fx.Node) -> Product | None:
    """The same, whatever the tensors' classes and shapes."""
    name = operation(node)
    if name == "linear" and (given := arguments(node, "input", "weight", bias=None)):
        return Product(given["input"], given["weight"], False, given["bias"])
    if name in _MATMULS and (given := arguments(node, "input", _MATMULS[name])):
        return Product(given["input"], given[_MATMULS[name]], True)
    keys = _WITH_BIAS.get(name)
    if keys and (given := arguments(node, "input", *keys, beta=1, alpha=1)):
        plain = given["beta"] == given["alpha"] == 1
        return Product(given[keys[0]], given[keys[1]], True, given["input"]) if plain else None
    if name in ("conv1d", "conv2d", "conv3d"):
        return _convolution(node)
    return _einsum(node) if name == "einsum" else None


def _convolution(node: fx.Node) -> Product | None:
    """Of size 1, on a batch."""
    given = arguments(node, "input", "weight", bias=None, stride=1, padding=0, dilation=1, groups=1)
    if not given:
        return None
    x, weight = (getattr(value(given[key]), "shape", ()) for key in ("input", "weight"))
    stride, padding = (
        set(each) if isinstance(each, (tuple, list)) else {each}
        for each in (given["stride"], given["padding"])
    )
    dense = stride == {1} and padding <= {0, "valid", "same"} and given["groups"] == 1
    if dense and len(x) == len(weight) > 2 and same_sizes(weight[2:], [1] * (len(weight) - 2)):
        return Product(given["input"], given["weight"], False, given["bias"], channels_first=True)
    return None


def _einsum(node: fx.Node) -> Product | None:
    given = arguments(node, "equation", "x", "weight")
    if not given or any(tensor(given[key]) is None for key in ("x", "weight")):
        return None
    equation = str(given["equation"]).replace(" ", "")
    if match := _EINSUM.fullmatch(equation):
        rows, inner, weight, outer = match.groups()
    elif (match := _STACKED_EINSUM.fullmatch(equation)) and match[1] in ("", match[4]):
        rows, inner, weight, outer = match[4] + match[2], match[3], match[5], match[6]
    else:
        return None
    letters = rows.strip(".") + inner + outer
    if len(set(letters)) < len(letters) or set(weight) != {inner, outer}:
        return None
    found = Product(given["x"], given["weight"], weight[0] == inner)
    # einsum would broadcast a dimension of size 1.
    return found if same_sizes(value(found.x).shape[-1:], found.sizes[:1]) else None


def is_bias(node: Any, of: Product, z: fx.Node) -> bool:
    """One value for each output, in the weight's dtype, that leaves the shape of `z` as it is."""
    bias, weight = tensor(node), value(of.weight)
    return (
        bias is not None
        and (of.channels_first or weight.dim() == 2 or of.members > 0)
        and (bias.dtype, bias.device) == (weight.dtype, weight.device)
        and 0 < bias.dim() <= value(z).dim()
        and (
            same_sizes(bias.shape, [1] * (bias.dim() - 1) + [of.sizes[1]])
            or (of.members > 0 and same_sizes(bias.shape, [of.members, 1, of.sizes[1]]))
        )
    )


def added(node: fx.Node, z: fx.Node) -> Any:
    """What the node adds to `z`."""
    given = arguments(node, "input", "other", alpha=1)
    if operation(node) not in ("add", "add_") or not given or given["alpha"] != 1:
        return None
    return _other(node, z, given["input"], given["other"])


def offset(node: fx.Node, z: fx.Node) -> float | None:
    """The number that the node adds to `z`."""
    if operation(node) in ("sub", "sub_") and node.args[:1] == (z,) and not node.kwargs:
        by = node.args[1] if len(node.args) == 2 else None
        return -float(by) if isinstance(by, (int, float)) else None
    return float(by) if isinstance(by := added(node, z), (int, float)) else None


def multiplier(node: fx.Node, z: fx.Node) -> Any:
    """What the node multiplies `z` by."""
    given = arguments(node, "input", "other")
    if operation(node) not in ("mul", "mul_") or not given:
        return None
    return _other(node, z, given["input"], given["other"])


def factor(node: fx.Node, z: fx.Node) -> Factor | None:
    name, given = operation(node).removesuffix("_"), arguments(node, "input", "other")
    if name == "neg" and arguments(node, "input"):
        return Factor(-1.0)
    divides = name in ("div", "truediv")
    if not given or not (name == "mul" or (divides and given["input"] is z)):
        return None
    by = _other(node, z, given["input"], given["other"])
    if isinstance(by, (int, float)):
        return Factor(float(by), divides)
    scalar = tensor(by)
    if scalar is None:
        is_number = isinstance(value(by), (torch.SymFloat, torch.SymInt))
        return Factor(by, divides) if is_number else None
    one = scalar.dim() == 0 or (same_sizes(scalar.shape, [1]) and scalar.dtype == value(z).dtype)
    return Factor(by, divides) if one else None


def _other(node: fx.Node, z: fx.Node, first: Any, second: Any) -> Any:
    """The operand that is not `z`, unless the node writes to it."""
    if first is z:
        return None if second is z else second
    return first if second is z and not operation(node).endswith("_") else None


def activation(node: fx.Node) -> Nonlinearity | None:
    name = operation(node).removesuffix("_")
    if name == "sin":
        return Nonlinearity("sine", (1.0,)) if arguments(node, "input") else None
    if name == "gelu":
        given = arguments(node, "input", approximate="none")
        name = GELUS.get(given["approximate"], "") if given else ""
        return Nonlinearity(name) if name else None
    if (usual := DEFAULTS.get(name)) is None:
        return None
    defaults = dict(zip(usual.definition.constants, (usual.a, usual.b), strict=False))
    given = arguments(node, "input", **defaults, inplace=False)
    # F.elu_ takes more constants in the place where F.elu takes a flag.
    if given is None or not isinstance(given["inplace"], bool):
        return None
    constants = tuple(given[key] for key in defaults)
    return Nonlinearity(name, constants) if all(map(is_constant, constants)) else None


def gated(z: fx.Node, readers: Sequence[fx.Node]) -> Formula | None:
    """`z * sigmoid(z)` or `z * tanh(softplus(z))`."""
    if len(readers) != 2:
        return None
    gate, last = sorted(readers)
    path = [gate]
    while len(path) < 3 and len(path[-1].users) == 1 and last not in path[-1].users:
        path += path[-1].users
    if list(path[-1].users) != [last] or operation(last) != "mul" or last.kwargs:
        return None
    if nodes.returns_its_argument(gate):
        return None
    gates = [found and found.settled() for found in map(activation, path)]
    if gates == [Activation("sigmoid")]:
        return Nonlinearity("silu"), [*path, last]
    if gates == [Activation("softplus", 1.0, 20.0), Activation("tanh")]:
        return Nonlinearity("mish"), [*path, last]
    return None


def squareplus(z: fx.Node, readers: Sequence[fx.Node]) -> Formula | None:
    """`(z + sqrt(z * z + b)) / 2`, perhaps in fp32 and converted back."""
    path, x = list[fx.Node](), z
    if len(readers) == 1 and operation(readers[0]) == "float":
        x = readers[0]
        path, readers = [x], list(x.users)
    if len(readers) != 2:
        return None
    path.append(min(readers))
    length = 5 if x is z else 7
    while len(path) < length and len(path[-1].users) == 1:
        path += path[-1].users
    if len(path) < length or any(operation(each).endswith("_") for each in path):
        return None
    square, shifted, root, total, halved, *back = path if x is z else path[1:]
    b = added(shifted, square)
    written = (
        _power(square, x) == 2
        and is_constant(b)
        and _power(root, shifted) == 0.5
        and added(total, root) is x
        and factor(halved, total) in (Factor(0.5), Factor(2.0, divides=True))
        and all(operation(each) == "to" and each.args == (halved, value(z).dtype) for each in back)
    )
    return (Nonlinearity("squareplus", (b,)), path) if written else None


def _power(node: fx.Node, z: fx.Node) -> float | None:
    """To which the node raises `z`."""
    if node.kwargs or node.args[:1] != (z,):
        return None
    name, rest = operation(node), node.args[1:]
    if name == "pow" and len(rest) == 1 and isinstance(rest[0], (int, float)):
        return rest[0]
    return 2 if (name, rest) == ("mul", (z,)) else {"square": 2, "sqrt": 0.5}.get(name)


def normalisation(node: fx.Node, z: fx.Node, of: Product) -> Normalisation | None:
    """LayerNorm or RMSNorm over the outputs of one row."""
    name, given = operation(node), None
    required = "input", "normalized_shape"
    if name == "layer_norm":
        given = arguments(node, *required, weight=None, bias=None, eps=1e-5, cudnn_enable=True)
    elif name == "rms_norm":
        given = arguments(node, *required, weight=None, eps=None)
    if not given or of.channels_first:
        return None
    if given["input"] is not z or not isinstance(given["normalized_shape"], Sequence):
        return None
    scale, shift = given["weight"], given.get("bias")
    parameters = [each for each in (scale, shift) if each is not None]
    eps = DEFAULT_EPS if given["eps"] is None else constant(given["eps"])
    fits = all(each is not z and is_bias(each, of, z) for each in parameters)
    if len(given["normalized_shape"]) != 1 or not fits or not eps:
        return None
    norm = Norm(name.removesuffix("_norm"), eps, scale is not None, shift is not None)
    return norm, parameters


def is_idle(node: fx.Node, z: fx.Node) -> bool:
    """Whether the node gives back the values of `z`, in the same shape and dtype."""
    name, result = operation(node), tensor(node)
    if result is None or node.args[:1] != (z,):
        return False
    if name in nodes.DROPOUTS:
        training = name == "dropout"  # alpha_dropout has the other default
        given = arguments(node, "input", p=0.5, training=training, inplace=False)
        return given is not None and (given["training"] is False or constant(given["p"]) == 0)
    return (
        name in {"clone", *nodes.CONVERSIONS, *nodes.RESHAPES}
        and (result.dtype, result.device) == (value(z).dtype, value(z).device)
        and same_sizes(result.shape, value(z).shape)
    )


def transposed_from(node: fx.Node) -> Any:
    """The matrix, or the stack of them, that the node is the transpose of, or None."""
    name, source = operation(node), node.args[0] if node.args else None
    if tensor(source) is None or (count := value(source).dim()) not in (2, 3) or node.kwargs:
        return None
    dims: Any = node.args[1:]
    dims = dims[0] if len(dims) == 1 and isinstance(dims[0], (tuple, list)) else dims
    order = [dim % count for dim in dims if isinstance(dim, int)]
    swaps = (
        name == "mT"
        or (name in ("t", "T") and count == 2)
        or (name == "transpose" and sorted(order) == [count - 2, count - 1])
        or (name == "permute" and order in ([1, 0], [0, 2, 1]))
    )
    return source if swaps else None


def is_constant(argument: Any) -> bool:
    """A number that does not depend on a tensor's values."""
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    number = value(argument)
    if isinstance(number, (torch.SymInt, torch.SymFloat)):
        return not has_free_unbacked_symbols(number)
    return isinstance(number, (int, float))


def constant(argument: Any) -> Any:
    """A number as a float, or None. Dynamo traces again if one that it had left open changes."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return float(guard_scalar(value(argument))) if is_constant(argument) else None
