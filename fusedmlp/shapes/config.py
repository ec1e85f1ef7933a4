"""Reading a Hugging Face config.json of the GPT-2, BERT or Llama family."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fusedmlp.errors import InputError
from fusedmlp.shapes.shape import whole_number
from fusedmlp.shapes.transformer import Transformer

_Config = dict[str, Any]
_LARGEST_FILE = 2**24  # room for any label map; a checkpoint given by mistake is not read whole


def read_config(path: str | os.PathLike[str]) -> Transformer:
    """The model that a config.json, or a folder holding one, describes."""
    file = Path(path).expanduser()
    try:
        if file.is_dir():
            file /= "config.json"
        config = _load(file)
        reader = _READERS[_model_type(config)]
        _refuse_variants(config)
        return reader(config)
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
    known = ", ".join(_READERS)
    # Guessing from the keys would miscount: many designs share BERT's and Llama's key names.
    if (name := config.get("model_type")) is None:
        raise InputError(f'it has no "model_type"; add one of {known}')
    if not isinstance(name, str) or name.strip().lower() not in _READERS:
        raise InputError(
            f"its model_type is {name!r:.40}, not one of {known}; "
            "`fusedmlp count` reads the checkpoint of any model"
        )
    return name.strip().lower()


def _refuse_variants(config: _Config) -> None:
    """Settings that change the count in ways that Transformer does not describe."""
    changed = [key for key in ("add_cross_attention", "pruned_heads") if config.get(key)]
    if config.get("position_embedding_type") not in (None, "absolute"):
        changed.append("position_embedding_type")
    if changed:
        raise InputError(
            f'its "{changed[0]}" changes the design; use `fusedmlp count` on the checkpoint'
        )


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
