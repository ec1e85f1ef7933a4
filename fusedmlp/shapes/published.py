"""Published transformers, by name."""

import re
from dataclasses import dataclass, replace

from fusedmlp.errors import InputError
from fusedmlp.shapes.transformer import BuiltTransformer, Transformer


@dataclass(frozen=True)
class Published:
    name: str
    model: Transformer | BuiltTransformer
    # False where no implementation is public, so that only the paper's sizes can be counted.
    exact: bool = True
    aliases: tuple[str, ...] = ()


def _bert(layers: int, width: int, heads: int) -> Transformer:
    return Transformer.of_family(
        "bert", layers=layers, width=width, heads=heads, vocabulary=30_522, positions=512
    )


def _gpt(layers: int, width: int, heads: int, positions: int = 1024) -> Transformer:
    return Transformer(layers, width, 50_257, positions, heads=heads)


def _llama(layers: int, width: int, heads: int, mlp_width: int) -> Transformer:
    sizes = {"layers": layers, "width": width, "heads": heads, "mlp_width": mlp_width}
    return Transformer.of_family("llama", vocabulary=128_256, kv_heads=8, **sizes)


_PALM = replace(
    _llama(118, 18_432, 48, 73_728), vocabulary=256_000, kv_heads=1, head_width=256, tied=True
)
# As `transformers` builds it, which takes seconds; tests/counting/test_building.py repeats that.
_DEEPSEEK_V3 = BuiltTransformer(
    architecture="DeepseekV3ForCausalLM",
    layers=61,
    width=7168,
    attention=11_413_422_080,
    mlp=657_758_617_600,
    embedding=1_853_358_080,
    other=1_006_592,
    experts=256,
    experts_per_token=8,
    active_parameters=37_552_282_624,
    flop_per_token=73_249_193_984,
)

PUBLISHED = (
    Published("bert-base", _bert(12, 768, 12), aliases=("bert", "bert-base-uncased")),
    Published("bert-large", _bert(24, 1024, 16), aliases=("bert-large-uncased",)),
    Published("gpt2-small", _gpt(12, 768, 12), aliases=("gpt2",)),
    Published("gpt2-medium", _gpt(24, 1024, 16)),
    Published("gpt2-large", _gpt(36, 1280, 20)),
    Published("gpt2-xl", _gpt(48, 1600, 25)),
    Published("llama3-8b", _llama(32, 4096, 32, 14_336), aliases=("llama3.1-8b",)),
    Published("llama3-70b", _llama(80, 8192, 64, 28_672), aliases=("llama3.1-70b",)),
    Published("llama3.1-405b", _llama(126, 16_384, 128, 53_248), aliases=("llama3-405b",)),
    Published("gpt3-175b", _gpt(96, 12_288, 96, 2048), exact=False, aliases=("gpt3",)),
    Published("palm-540b", _PALM, exact=False, aliases=("palm",)),
    Published("deepseek-v3", _DEEPSEEK_V3, aliases=("deepseek-r1",)),
)


def published_model(name: str) -> Published:
    """Look a model up, ignoring case and punctuation: "GPT-2 XL" finds gpt2-xl."""
    for entry in PUBLISHED:
        if _key(name) in map(_key, (entry.name, *entry.aliases)):
            return entry
    if _key(name).startswith("vgg"):
        raise InputError(
            f"{name} is not a transformer; give its checkpoint to `fusedmlp count`, "
            "or the module to fusedmlp.count"
        )
    names = ", ".join(entry.name for entry in PUBLISHED)
    raise InputError(f"there is no model named {name!r:.60}; give a config.json or one of {names}")


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
