"""From tiny-cuda-nn's JSON configurations to a layout of parts and a chain."""

import difflib
import itertools
import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy

from fusedmlp.errors import InputError
from fusedmlp.kernels.chain import IDENTITY, Activation, Chain, Layer
from fusedmlp.kernels.encodings import Layout, Level, Part

_ALIGNMENT = 16  # of a network's inputs and outputs
_PRIMES = (1, 2654435761, 805459861, 3674653429)
_GRIDS = {"HashGrid": "Hash", "DenseGrid": "Dense", "TiledGrid": "Tiled", "Grid": "Hash"}
_OTHERS = ("SphericalHarmonics", "Frequency", "TriangleWave", "OneBlob", "Identity", "Composite")
_NRC = ("NRC", "OneBlobFrequency")
_NETWORKS = ("FullyFusedMLP", "CutlassMLP", "MLP", "MegakernelMLP")
_ACTIVATIONS = {
    "None": IDENTITY,
    "ReLU": Activation("relu"),
    "LeakyReLU": Activation("leaky_relu", 0.01),
    "SiLU": Activation("silu"),
    "Exponential": Activation("exp"),
    "Sine": Activation("sine", 1.0),
    "Sigmoid": Activation("sigmoid"),
    "Squareplus": Activation("squareplus", 0.04),
    "Softplus": Activation("softplus", 10.0, 20.0),
    "Tanh": Activation("tanh"),
}
_f32 = numpy.float32


def whole(value: Any, name: str, least: int = 1, most: int = 2**20) -> int:
    """A float is cut short, as tiny-cuda-nn does."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not least <= float(value) < most + 1
    ):
        raise InputError(f"{name} must be a number from {least} to {most:,}, not {value!r:.40}")
    return int(float(value))


class _Config:
    """Remembers which keys were asked for, to tell a misspelt one from a foreign one."""

    def __init__(self, given: Any, what: str) -> None:
        if not isinstance(given, Mapping):
            raise InputError(f"{what} must be a dictionary, not {type(given).__name__}")
        self._given, self._what, self._asked = given, what, set[str]()

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        return self._given[key] if key in self._given else default  # noqa: SIM401, for OmegaConf

    def whole(self, key: str, default: int, least: int = 1, most: int = 2**20) -> int:
        return whole(self.get(key, default), key, least, most)

    def number(self, key: str, default: float) -> float:
        value = self.get(key, default)
        if not isinstance(value, Real) or not abs(float(value)) < 1e38:
            raise InputError(f"{key} must be a finite number, not {value!r:.40}")
        return float(_f32(float(value)))

    def choice(self, key: str, default: str, names: Collection[str]) -> str:
        value = self.get(key, default)
        for name in names:
            if isinstance(value, str) and value.lower() == name.lower():
                return name
        raise InputError(f"fusedmlp.tcnn has no {key} {value!r:.40}: use {', '.join(names)}")

    def refuse(self, *keys: str) -> None:
        for key in keys:
            if self.get(key):
                raise InputError(f"fusedmlp.tcnn does not have the option {key}")

    def warn_of_misspellings(self) -> None:
        missing = sorted(key for key in self._asked if key not in self._given)
        for key in self._given:
            near = difflib.get_close_matches(str(key).lower(), missing, 1, 0.85)
            if near and key not in self._asked:
                message = f"{self._what} has the key {key!r}, which is ignored. Is it {near[0]!r}?"
                warnings.warn(message, stacklevel=2)


def describe(
    inputs: int, outputs: int | None, encoding: Any, network: Any
) -> tuple[Layout, Chain | None]:
    """The chain has the padded sizes. Its matrices come first among the parameters."""
    parts = _parts(inputs, _Config(encoding, "encoding_config"))
    parts, columns = _side_by_side(parts, 1 if outputs is None else _ALIGNMENT)
    chain = None if outputs is None else _chain(columns, outputs, network)
    first = sum(layer.inputs * layer.outputs for layer in chain.layers) if chain else 0
    for index, part in enumerate(parts):
        parts[index] = part._replace(first_parameter=first)
        first += part.parameters
    return Layout(inputs, columns, tuple(parts)), chain


def _side_by_side(parts: Sequence[Part], alignment: int) -> tuple[list[Part], int]:
    """A part is padded up to where the next may start: a grid, at a multiple of its features."""
    placed, column = [], 0
    following = [part.group if part.levels else 1 for part in parts[1:]]
    for part, multiple in zip(parts, [*following, alignment], strict=True):
        padding = -(column + part.columns) % multiple
        placed.append(part._replace(first_column=column, padding=padding))
        column += part.columns + padding
    return placed, column


def _parts(inputs: int, config: _Config, *, nested: bool = False) -> list[Part]:
    name = config.choice("otype", "OneBlob", [*_GRIDS, *_OTHERS, *_NRC])
    if name in _GRIDS:
        parts = [_grid(inputs, config, _GRIDS[name])]
    elif name == "SphericalHarmonics":
        if inputs != 3:
            raise InputError(f"SphericalHarmonics takes 3 inputs, not {inputs}")
        parts = [Part("harmonics", 3, config.whole("degree", 4, most=8))]
    elif name == "Frequency":
        parts = [Part("frequency", inputs, 2 * config.whole("n_frequencies", 12, most=62))]
    elif name == "TriangleWave":
        parts = [Part("triangle", inputs, config.whole("n_frequencies", 12, most=62))]
    elif name == "OneBlob":
        parts = [Part("blob", inputs, config.whole("n_bins", 16, most=4096))]
    elif name == "Identity":
        scale, offset = config.number("scale", 1), config.number("offset", 0)
        parts = [Part("identity", inputs, 1, scale=scale, offset=offset)]
    elif name in _NRC:
        waves = {"otype": "TriangleWave", "n_frequencies": config.get("n_frequencies", 12)}
        blobs = {"otype": "OneBlob", "n_bins": config.get("n_bins", 4)}
        sized = [waves | {"n_dims_to_encode": 3}, blobs | {"n_dims_to_encode": 5}]
        parts = _composite(inputs, [*sized, {"otype": "Identity"}])
    else:
        config.choice("reduction", "Concatenation", ["Concatenation"])
        parts = _composite(inputs, config.get("nested"))
    if nested and len(parts) > 1 and any(part.levels for part in parts):
        raise InputError("fusedmlp.tcnn has no grid in a Composite within a Composite")
    config.warn_of_misspellings()
    return parts


def _composite(inputs: int, nested: Any) -> list[Part]:
    if not isinstance(nested, Sequence) or isinstance(nested, str):
        raise InputError("a Composite needs a list of encodings under the key 'nested'")
    configs = [_Config(each, "a nested encoding") for each in nested]
    if any(each.get("dims_to_encode_begin") is not None for each in configs):
        raise InputError("fusedmlp.tcnn does not have the option dims_to_encode_begin")
    given = [each.get("n_dims_to_encode") for each in configs]
    counts = [each if each is None else whole(each, "n_dims_to_encode", 0) for each in given]
    rest = inputs - sum(filter(None, counts))
    if rest < 0:
        raise InputError(f"the nested encodings take {inputs - rest} inputs, of {inputs}")
    if counts.count(None) > 1:
        raise InputError("only one nested encoding may leave out n_dims_to_encode")
    parts, first = [], 0
    for config, count in zip(configs, (rest if x is None else x for x in counts), strict=True):
        own = _parts(count, config, nested=True) if count else []
        parts += [part._replace(first_input=first + part.first_input) for part in own]
        first += count
    if not parts:
        raise InputError("a Composite needs a nested encoding that takes an input")
    return parts


def _grid(inputs: int, config: _Config, default_type: str) -> Part:
    if not 2 <= inputs <= 4:
        raise InputError(f"a grid takes 2 to 4 inputs, not {inputs}")
    config.refuse("stochastic_interpolation", "fixed_point_pos")
    config.choice("hash", "CoherentPrime", ["CoherentPrime"])
    kind = config.choice("type", default_type, ["Hash", "Dense", "Tiled"])
    blend = config.choice("interpolation", "Linear", ["Nearest", "Linear", "Smoothstep"])
    features, count = (
        config.whole("n_features_per_level", 2),
        config.whole("n_levels", 16, most=128),
    )
    if features not in (1, 2, 4, 8):
        raise InputError(f"n_features_per_level must be 1, 2, 4 or 8, not {features}")
    if (total := config.get("n_features", config.get("n_grid_features"))) is not None:
        count, odd = divmod(whole(total, "n_features", features, 128 * features), features)
        if odd or config.get("n_levels") is not None:
            raise InputError(f"n_features must be a multiple of {features}, without n_levels")
    base, bits = config.whole("base_resolution", 16), config.whole("log2_hashmap_size", 19, 0, 31)
    to_256 = math.exp(_f32(math.log(_f32(256 / base))) / _f32(max(count - 1, 1)))
    growth = config.number("per_level_scale", to_256 if kind == "Dense" else 2)
    if growth <= 0 or math.log2(growth) * (count - 1) + math.log2(base) > 31:
        raise InputError(f"per_level_scale={growth:g} must keep resolutions between 0 and 2^31")
    most = min({"Dense": 2**31, "Tiled": base**inputs, "Hash": 2**bits}[kind], 2**31)
    levels, start = [], 0
    for level in range(count):
        # Each step rounds to fp32. In double precision, some levels get another size.
        scale = _f32(2 ** float(_f32(level) * _f32(math.log2(growth)))) * _f32(base) - _f32(1)
        side = max(math.ceil(scale) + 1, 1)
        size = min(-(-(side**inputs) // 8) * 8, most)
        hashed = kind == "Hash" and size < side**inputs
        # tiny-cuda-nn gives a tiled level of 2^32 corners or more a single entry.
        steps = [side**axis if side**inputs < 2**32 else 0 for axis in range(inputs)]
        own = _PRIMES[:inputs] if hashed else tuple(steps)
        levels.append(Level(float(scale), start, size, hashed, own))
        start += size
    if start >= 2**32:
        raise InputError(f"the grid is too large: it would have {start * features:,} parameters")
    return Part("grid", inputs, features, tuple(levels), blend.lower())


def _chain(inputs: int, outputs: int, network: Any) -> Chain:
    config = _Config(network, "network_config")
    config.choice("otype", "MLP", _NETWORKS)
    hidden = _ACTIVATIONS[config.choice("activation", "ReLU", _ACTIVATIONS)]
    last = _ACTIVATIONS[config.choice("output_activation", "None", _ACTIVATIONS)]
    widths = [config.whole("n_neurons", 128)] * config.whole("n_hidden_layers", 5, 0, 4096)
    config.warn_of_misspellings()
    sizes = itertools.pairwise([inputs, *widths, outputs + -outputs % _ALIGNMENT])
    return Chain(
        tuple(
            Layer(m, n, False, () if after == IDENTITY else (after,))
            for (m, n), after in zip(sizes, [hidden] * len(widths) + [last], strict=True)
        )
    )
