"""Reading a Hugging Face config.json: three families by formula, the rest by building them."""

import importlib.util
import json
import os
import re
from pathlib import Path
from typing import Any

from fusedmlp.errors import InputError
from fusedmlp.files import reading, user_path
from fusedmlp.shapes.shape import whole_number
from fusedmlp.shapes.transformer import BuiltTransformer, Transformer

_Config = dict[str, Any]
_LARGEST_FILE = 2**24  # room for any label map; a checkpoint given by mistake is not read whole
# By model_type, the classes whose count a formula gives. BERT's is stated without a task head.
_FORMULAS = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), r"(Bert|Roberta|XLMRoberta)(Model|For\w+)"),
}


def read_config(path: str | os.PathLike[str]) -> Transformer | BuiltTransformer:
    """The model that a config.json, or a folder holding one, describes."""
    file = user_path(path)
    if os.path.isdir(file):
        file /= "config.json"
    with reading(file):
        config = _load(file)
        if not (reason := _beyond_the_formulas(config)):
            return _by_formula(config)
        if importlib.util.find_spec("transformers") is None:
            raise InputError(
                f"{reason} needs transformers: pip install 'fusedmlp[transformers]', "
                "or use `fusedmlp count` on the checkpoint"
            )
        from fusedmlp.counting.building import build_and_count  # takes seconds

        return build_and_count(config)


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
    # Guessing from the keys would miscount: many designs share BERT's and Llama's key names.
    if not isinstance(name := config.get("model_type"), str):
        raise InputError('it has no "model_type"; add one, such as "gpt2", "bert" or "llama"')
    return config | {"model_type": name.strip().lower()}


def _beyond_the_formulas(config: _Config) -> str | None:
    """What in the file Transformer does not describe, if anything."""
    family, names = config["model_type"], config.get("architectures") or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError('"architectures" must be a list of names, such as ["GPT2LMHeadModel"]')
    # transformers 5 ignores these two, and would build another model than the checkpoint's.
    ignored = ["pruned_heads", *["position_embedding_type"] * (family in _FORMULAS)]
    if changed := [key for key in ignored if config.get(key) and config[key] != "absolute"]:
        raise InputError(
            f'its "{changed[0]}" changes the design; use `fusedmlp count` on the checkpoint'
        )
    if family not in _FORMULAS:
        return f"its model_type {family!r:.40}"
    if names and not re.fullmatch(_FORMULAS[family], names[0], re.IGNORECASE):
        return f"its architecture {names[0]!r:.60}"
    return 'its "add_cross_attention"' if config.get("add_cross_attention") else None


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


def _by_formula(config: _Config) -> Transformer:
    if (family := config["model_type"]) == "gpt2":
        return Transformer(
            layers=_required(config, "n_layer", "num_hidden_layers"),
            width=_required(config, "n_embd", "hidden_size"),
            vocabulary=_required(config, "vocab_size"),
            positions=_required(config, "n_positions", "max_position_embeddings"),
            heads=_optional(config, "n_head", "num_attention_heads"),
            mlp_width=_optional(config, "n_inner"),
            tied=_flag(config, "tie_word_embeddings", True),
        )
    sizes = {
        "layers": _required(config, "num_hidden_layers"),
        "width": _required(config, "hidden_size"),
        "vocabulary": _required(config, "vocab_size"),
        "heads": _optional(config, "num_attention_heads"),
        "mlp_width": _required(config, "intermediate_size"),
    }
    if "bert" in family:
        positions = _required(config, "max_position_embeddings")
        types = _optional(config, "type_vocab_size") or 2
        return Transformer.of_family("bert", **sizes, positions=positions, token_types=types)
    if family == "mistral":  # it never has biases, and groups its queries by default
        config = {"num_key_value_heads": 8, **config, "attention_bias": False, "mlp_bias": False}
    return Transformer.of_family(
        "llama",
        **sizes,
        kv_heads=_optional(config, "num_key_value_heads"),
        head_width=_optional(config, "head_dim"),
        tied=_flag(config, "tie_word_embeddings", False),
        attention_bias=_flag(config, "attention_bias", False),
        mlp_bias=_flag(config, "mlp_bias", False),
    )
