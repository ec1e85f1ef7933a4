"""Reading a Hugging Face config.json: three families by formula, the rest by building them."""

import importlib.util
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fusedmlp.errors import InputError
from fusedmlp.files import user_path
from fusedmlp.shapes.built import BuiltTransformer
from fusedmlp.shapes.shape import whole_number
from fusedmlp.shapes.transformer import Transformer

_Config = dict[str, Any]
_LARGEST_FILE = 2**24  # room for any label map; a checkpoint given by mistake is not read whole


def read_config(path: str | os.PathLike[str]) -> Transformer | BuiltTransformer:
    """The model that a config.json, or a folder holding one, describes."""
    file = user_path(path)
    try:
        if file.is_dir():
            file /= "config.json"
        config = _load(file)
        config["model_type"] = _model_type(config)
        if reason := _beyond_the_formulas(config):
            return _build(config, reason)
        return _READERS[config["model_type"]](config)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"cannot read {file}: {error}") from None


def _load(file: Path) -> _Config:
    with file.open("rb") as stream:
        content = stream.read(_LARGEST_FILE + 1)
    # The keys and values that matter are ASCII, so a stray byte in a label does no harm.
    text = content.decode(json.detect_encoding(content), errors="replace")
    if len(content) > _LARGEST_FILE or "\0" in text:
        raise InputError("it is not a config.json; for a checkpoint, use `fusedmlp count`")
    if not text.strip():
        raise InputError("it is empty")
    try:
        config = json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"it is not valid JSON at {place}: {error.msg}") from None
    except (ValueError, RecursionError):
        raise InputError("it holds a number too long or a nesting too deep to read") from None
    if not isinstance(config, dict):
        raise InputError('it must hold one JSON object, such as {"model_type": "gpt2", ...}')
    return config


def _model_type(config: _Config) -> str:
    # Guessing from the keys would miscount: many designs share BERT's and Llama's key names.
    if not isinstance(name := config.get("model_type"), str):
        raise InputError('it has no "model_type"; add one, such as "gpt2", "bert" or "llama"')
    return name.strip().lower()


def _beyond_the_formulas(config: _Config) -> str | None:
    """What in the file Transformer does not describe, if anything."""
    family, names = config["model_type"], config.get("architectures") or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError('"architectures" must be a list of names, such as ["GPT2LMHeadModel"]')
    # transformers 5 ignores these two, and would build another model than the checkpoint's.
    ignored = ["pruned_heads", *["position_embedding_type"] * (family in _READERS)]
    if changed := [key for key in ignored if config.get(key) and config[key] != "absolute"]:
        raise InputError(
            f'its "{changed[0]}" changes the design; use `fusedmlp count` on the checkpoint'
        )
    if family not in _READERS:
        return f"its model_type {family!r:.40}"
    if names and not re.fullmatch(_ARCHITECTURES[_READERS[family]], names[0], re.IGNORECASE):
        return f"its architecture {names[0]!r:.60}"
    return 'its "add_cross_attention"' if config.get("add_cross_attention") else None


def _build(config: _Config, reason: str) -> BuiltTransformer:
    if importlib.util.find_spec("transformers") is None:
        raise InputError(
            f"{reason} needs transformers: pip install 'fusedmlp[transformers]', "
            "or use `fusedmlp count` on the checkpoint"
        )
    from fusedmlp.counting.building import build_and_count  # takes seconds

    return build_and_count(config)


def _optional(config: _Config, *keys: str) -> int | None:
    for key in keys:
        if (value := config.get(key)) is not None:
            whole = isinstance(value, float) and value.is_integer()
            return whole_number(int(value) if whole else value, f'"{key}"')
    return None


def _required(config: _Config, *keys: str) -> int:
    if (value := _optional(config, *keys)) is None:
        raise InputError(f'"{keys[0]}" is missing')
    return value


def _flag(config: _Config, key: str, default: bool) -> bool:
    value = config.get(key, default)
    if value not in (True, False, None):
        raise InputError(f'"{key}" must be true or false, not {value!r:.40}')
    return bool(value)


def _gpt2(config: _Config) -> Transformer:
    return Transformer(
        layers=_required(config, "n_layer", "num_hidden_layers"),
        width=_required(config, "n_embd", "hidden_size"),
        vocabulary=_required(config, "vocab_size"),
        positions=_required(config, "n_positions", "max_position_embeddings"),
        heads=_optional(config, "n_head", "num_attention_heads"),
        mlp_width=_optional(config, "n_inner"),
        tied=_flag(config, "tie_word_embeddings", True),
    )


def _common_sizes(config: _Config) -> dict[str, int | None]:
    return {
        "layers": _required(config, "num_hidden_layers"),
        "width": _required(config, "hidden_size"),
        "vocabulary": _required(config, "vocab_size"),
        "heads": _optional(config, "num_attention_heads"),
        "mlp_width": _required(config, "intermediate_size"),
    }


def _bert(config: _Config) -> Transformer:
    return Transformer.of_family(
        "bert",
        **_common_sizes(config),
        positions=_required(config, "max_position_embeddings"),
        token_types=_optional(config, "type_vocab_size") or 2,
    )


def _llama(config: _Config) -> Transformer:
    return Transformer.of_family(
        "llama",
        **_common_sizes(config),
        kv_heads=_optional(config, "num_key_value_heads"),
        head_width=_optional(config, "head_dim"),
        tied=_flag(config, "tie_word_embeddings", False),
        attention_bias=_flag(config, "attention_bias", False),
        mlp_bias=_flag(config, "mlp_bias", False),
    )


def _mistral(config: _Config) -> Transformer:
    # Llama's design, except that it never has biases and groups its queries by default.
    return _llama({"num_key_value_heads": 8, **config, "attention_bias": False, "mlp_bias": False})


_READERS: dict[str, Callable[[_Config], Transformer]] = {
    "gpt2": _gpt2,
    "bert": _bert,
    "roberta": _bert,
    "xlm-roberta": _bert,
    "llama": _llama,
    "mistral": _mistral,
}
# The classes whose count the formula gives. BERT's is stated without a task head.
_ARCHITECTURES: dict[Callable[[_Config], Transformer], str] = {
    _gpt2: "GPT2LMHeadModel",
    _bert: r"(Bert|Roberta|XLMRoberta)(Model|For\w+)",
    _llama: "LlamaForCausalLM",
    _mistral: "MistralForCausalLM",
}
