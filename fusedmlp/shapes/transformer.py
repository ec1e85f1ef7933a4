"""A transformer's parameters: the 12·L·d² rule, the exact count, and shapes of equal size."""

import bisect
import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from fusedmlp.errors import InputError
from fusedmlp.shapes.family import checked_depths
from fusedmlp.shapes.shape import whole_number

DEFAULT_LAYERS = (1, 2, 4, 8, 16, 32, 64, 128)

# How each family differs from the defaults. BERT's norm after the embeddings costs the same
# as the others' norm after the last layer.
FAMILIES: dict[str, dict[str, Any]] = {
    "gpt2": {},
    "bert": {"token_types": 2, "pooler": True},
    "llama": {
        "gated": True,
        "tied": False,
        "attention_bias": False,
        "mlp_bias": False,
        "norm_bias": False,
    },
}


class Totals:
    """What follows from a model's depth, width and parts, however those were counted."""

    @property
    def matrices(self: Any) -> int:
        """Attention and MLP weights: what 12·L·d² estimates."""
        return self.attention + self.mlp

    @property
    def parameters(self: Any) -> int:
        return self.matrices + self.embedding + self.other

    @property
    def rule_of_thumb(self: Any) -> int:
        """12·L·d²."""
        return 12 * self.layers * self.width**2

    @property
    def aspect_ratio(self: Any) -> float:
        """d / L."""
        return self.width / self.layers


@dataclass(frozen=True, kw_only=True)
class BuiltTransformer(Totals):
    """A model of any design, counted as built and not by a formula. Its sizes cannot be changed."""

    architecture: str  # the class in `transformers`
    layers: int
    width: int
    attention: int
    mlp: int  # with every expert and the routers
    embedding: int
    other: int
    experts: int = 0  # in each layer that has them
    experts_per_token: int | None = None
    active_parameters: int | None  # None for experts whose routing could not be read
    flop_per_token: int | None  # None unless a token passes once through one stack of layers


@dataclass(frozen=True)
class Transformer(Totals):
    """A stack of attention and MLP blocks. The defaults are GPT-2's design."""

    layers: int
    width: int
    vocabulary: int
    positions: int = 0  # learned ones; rotary positions hold no parameters
    _: KW_ONLY
    heads: int | None = None  # they change the count only with kv_heads or head_width
    kv_heads: int | None = None
    head_width: int | None = None
    mlp_width: int | None = None
    gated: bool = False
    tied: bool = True
    attention_bias: bool = True
    mlp_bias: bool = True
    norm_bias: bool = True
    token_types: int = 0
    pooler: bool = False

    def __post_init__(self) -> None:
        optional = ("heads", "kv_heads", "head_width", "mlp_width")
        least = {"layers": 1, "width": 1, "vocabulary": 1, "positions": 0, "token_types": 0}
        least |= {name: 1 for name in optional if getattr(self, name) is not None}
        for name, bound in least.items():
            number = whole_number(getattr(self, name), name.replace("_", " "), least=bound)
            object.__setattr__(self, name, number)
        if self.heads is None:
            if self.kv_heads or self.head_width:
                raise InputError("key-value heads or a head width need the number of heads too")
        elif self.head_width is None and self.width % self.heads:
            raise InputError(
                f"a width of {self.width} does not split into {self.heads} heads; "
                "give a number of heads that divides it"
            )
        elif self.kv_heads and self.heads % self.kv_heads:
            raise InputError(
                f"{self.heads} heads cannot share {self.kv_heads} key-value heads evenly; "
                f"give a number that divides {self.heads}"
            )

    @classmethod
    def of_family(cls, family: str, **fields: Any) -> "Transformer":
        """A model with the design of "gpt2", "bert" or "llama", but for the given fields."""
        key = family.lower().replace("-", "")
        if key not in FAMILIES:
            raise InputError(f"there is no family {family!r}; choose {', '.join(FAMILIES)}")
        return cls(**(FAMILIES[key] | fields))

    @property
    def hidden_units(self) -> int:
        """The MLP's width: as given, or else 4d, or 8d/3 when gated, which costs the same."""
        return self.mlp_width or (-(-8 * self.width // 3) if self.gated else 4 * self.width)

    @property
    def attention(self) -> int:
        """The query, key, value and output matrices."""
        queries, keys = self.attention_widths
        return self.layers * 2 * self.width * (queries + keys)

    @property
    def mlp(self) -> int:
        """The MLPs' matrices: two in each layer, or three when gated."""
        return self.layers * (2 + self.gated) * self.width * self.hidden_units

    @property
    def embedding(self) -> int:
        """Tokens, positions and token types, and the output matrix when it is untied."""
        tokens = self.vocabulary * (1 if self.tied else 2)
        return (tokens + self.positions + self.token_types) * self.width

    @property
    def other(self) -> int:
        """Biases, norms and the pooler."""
        queries, keys = self.attention_widths
        biases = self.attention_bias * (queries + 2 * keys + self.width)
        biases += self.mlp_bias * ((1 + self.gated) * self.hidden_units + self.width)
        norms = (2 * self.layers + 1) * (1 + self.norm_bias) * self.width
        return self.layers * biases + norms + self.pooler * (self.width + 1) * self.width

    @property
    def active_parameters(self) -> int:
        """All of them, as it has no experts."""
        return self.parameters

    @property
    def flop_per_token(self) -> int:
        """Of a forward pass through the weights, without the attention to other tokens."""
        output = 0 if self.pooler else self.vocabulary * self.width  # BERT has no task head
        return 2 * (self.matrices + output)

    @property
    def attention_widths(self) -> tuple[int, int]:
        """Of all queries together, and of all keys."""
        heads = self.heads or 1
        head_width = self.head_width or self.width // heads
        return heads * head_width, (self.kv_heads or heads) * head_width


def equal_size_transformers(
    budget: int, like: Transformer, depths: Iterable[int] = DEFAULT_LAYERS, *, multiple: int = 32
) -> tuple[Transformer, ...]:
    """For each depth, the model of `like`'s design whose `matrices` are nearest to `budget`.

    Depths that would be narrower than twice `multiple` are left out, since rounding would put
    them far from the budget.
    """
    budget = whole_number(budget, "the non-embedding budget")
    depths = checked_depths(depths)
    step = math.lcm(whole_number(multiple, "the width multiple"), _group_size(like))
    nearest = [_nearest(like, depth, budget, step, "matrices") for depth in depths]
    if models := tuple(model for model in nearest if model.width >= 2 * step):
        return models
    raise InputError(
        f"a non-embedding budget of {budget:,} is too small for widths of {2 * step} or more; "
        f"give about {_reshaped(like, depths[0], 2 * step).matrices:,}, or a smaller width multiple"
    )


def equal_total_transformers(models: Sequence[Transformer], multiple: int) -> list[Transformer]:
    """The same depths, each with a total nearest to that of the middle one of `models`."""
    like = models[len(models) // 2]
    step = math.lcm(multiple, _group_size(like))
    nearest = [_nearest(like, one.layers, like.parameters, step, "parameters") for one in models]
    return [
        old if old.width == new.width else new for old, new in zip(models, nearest, strict=True)
    ]


def _nearest(like: Transformer, layers: int, budget: int, step: int, count: str) -> Transformer:
    def over(width: int) -> int:
        return getattr(_reshaped(like, layers, width), count) - budget

    # The query and output matrices alone hold 2·d², which bounds the width.
    widths = range(step, math.isqrt(budget) + step + 1, step)
    first = bisect.bisect(widths, 0, key=over)
    around = widths[max(first - 1, 0) : first + 1]
    return _reshaped(like, layers, min(around, key=lambda width: abs(over(width))))


def _group_size(model: Transformer) -> int:
    return model.heads // model.kv_heads if model.heads and model.kv_heads else 1


def _reshaped(like: Transformer, layers: int, width: int) -> Transformer:
    """Keep the MLP's expansion and the heads per key-value head; the count needs no more."""
    grouped = _group_size(like) > 1
    return dataclasses.replace(
        like,
        layers=layers,
        width=width,
        heads=_group_size(like) if grouped else None,
        kv_heads=1 if grouped else None,
        head_width=None,
        mlp_width=like.mlp_width and max(like.mlp_width * width // like.width, 1),
    )
