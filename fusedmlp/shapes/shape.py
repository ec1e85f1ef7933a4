"""The sizes of an MLP, and the one definition of what they cost."""

import itertools
import operator
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, SupportsIndex

from fusedmlp.errors import InputError

# Far past any real model. They keep a slip of the finger from filling memory or the screen.
MAX_DEPTH = 10_000
MAX_COUNT = 10**15


def whole_number(value: Any, what: str, *, least: int = 1, most: int = MAX_COUNT) -> int:
    """`value` as a Python int, since NumPy's integers overflow in products."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise InputError(f"{what} must be a whole number, not {value!r:.40}")
    if number < least:
        raise InputError(f"{what} must be at least {least:,}, not {number:,}")
    if number > most:
        raise InputError(f"{what} must be at most {most:,}")
    return number


@dataclass(frozen=True)
class Layer:
    """One Linear."""

    inputs: int
    outputs: int
    bias: bool = True

    @property
    def macs(self) -> int:
        """Multiply-adds per row."""
        return self.inputs * self.outputs

    @property
    def parameters(self) -> int:
        return self.macs + self.outputs * self.bias


@dataclass(frozen=True, init=False)
class Shape:
    """An MLP's sizes, `[inputs, hidden..., outputs]`."""

    sizes: tuple[int, ...]
    bias: bool

    def __init__(self, sizes: Iterable[SupportsIndex], bias: bool = True) -> None:
        object.__setattr__(self, "sizes", _checked(sizes))
        object.__setattr__(self, "bias", bool(bias))

    @property
    def depth(self) -> int:
        """The number of hidden layers."""
        return len(self.sizes) - 2

    @property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(Layer(a, b, self.bias) for a, b in itertools.pairwise(self.sizes))

    @property
    def parameters(self) -> int:
        # Equal layers are counted together: the solvers try many shapes, some very deep.
        repeats = Counter(itertools.pairwise(self.sizes))
        return sum(n * Layer(a, b, self.bias).parameters for (a, b), n in repeats.items())

    @property
    def macs(self) -> int:
        """Multiply-adds per row, without biases."""
        return sum(layer.macs for layer in self.layers)

    @property
    def flops(self) -> int:
        """Floating-point operations per row: two for each multiply-add."""
        return 2 * self.macs

    def __str__(self) -> str:
        parts = [str(self.sizes[0])]
        for width, run in itertools.groupby(self.sizes[1:-1]):
            repeats = len(list(run))
            parts += [f"{width}×{repeats}"] if repeats > 2 else [str(width)] * repeats
        return "-".join([*parts, str(self.sizes[-1])])


def _checked(sizes: Any) -> tuple[int, ...]:
    try:
        if isinstance(sizes, str | bytes | set | frozenset | dict):
            raise TypeError
        given = tuple(itertools.islice(sizes, MAX_DEPTH + 3))
    except TypeError:
        raise InputError(
            f"sizes must be a list of whole numbers such as [32, 64, 64, 4], not {sizes!r:.40}"
        ) from None
    if len(given) < 2:
        raise InputError(
            f"sizes needs at least the inputs and the outputs, as in [32, 64, 4], not {list(given)}"
        )
    if len(given) > MAX_DEPTH + 2:
        raise InputError(f"sizes may hold at most {MAX_DEPTH:,} hidden layers")
    if set(map(type, given)) == {int} and min(given) >= 1 and max(given) <= MAX_COUNT:
        return given
    return tuple(whole_number(size, f"sizes[{place}]") for place, size in enumerate(given))
