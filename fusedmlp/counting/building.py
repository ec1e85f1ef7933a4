"""Counting a config.json by building its model with `transformers`, with no weights or network."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from huggingface_hub import constants as hub
from torch import nn

from fusedmlp.errors import InputError
from fusedmlp.shapes.transformer import BuiltTransformer

_MOST_LAYERS = 1000  # each takes milliseconds to build, even on the meta device
_LAYERS_KEY = re.compile(r"(^|_)(layers?|depth|blocks)$")
# They say how to run or store a model, and an implementation can name code on the hub.
_IGNORED_KEY = re.compile(r"_implementation(_internal)?$|^(quantization_config|auto_map)$")
_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)
_MLP = re.compile(
    r"mlp|ffn|feed_?forward|expert|moe|intermediate|densereludense|\b(ff|fc\d)\b"
    r"|\d\.output\.dense",
    re.IGNORECASE,
)
_ROUTING = re.compile(r"router|expert|moe")
_ROUTED_KEYS = ("num_experts_per_tok", "moe_topk", "top_k_experts", "moe_k", "moe_top_k")


def build_and_count(fields: dict[str, Any]) -> BuiltTransformer:
    """`fields` is the file's content, with a "model_type"."""
    if fields["model_type"] not in transformers.CONFIG_MAPPING:
        raise _unknown(f"model_type {fields['model_type']!r:.40}")
    try:
        with _offline_and_quiet(), torch.device("meta"):
            config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(_cleaned(fields))
            config._attn_implementation = "eager"  # some designs default to a kernel on the hub
            return _tally(_model_class(config)(config))
    except InputError:
        raise
    except Exception as error:  # each design checks its settings in its own way
        cause = " ".join(str(error).split())
        raise InputError(f"transformers cannot build its model offline: {cause:.200}") from None


def _unknown(what: str) -> InputError:
    return InputError(
        f"transformers {transformers.__version__} has no {what}, and a model's own code is never "
        "run; upgrade transformers, or use `fusedmlp count` on the checkpoint"
    )


def _cleaned(fields: dict[str, Any]) -> dict[str, Any]:
    cleaned = {}
    for key, value in fields.items():
        if _LAYERS_KEY.search(key) and isinstance(value, int) and value > _MOST_LAYERS:
            raise InputError(f'"{key}" is past the limit of {_MOST_LAYERS:,}')
        if not _IGNORED_KEY.search(key):
            cleaned[key] = _cleaned(value) if isinstance(value, dict) else value
    return cleaned


@contextmanager
def _offline_and_quiet() -> Iterator[None]:
    """The hub reads its variable on import, so the constant is what counts by now."""
    offline, verbosity = hub.HF_HUB_OFFLINE, transformers.logging.get_verbosity()
    hub.HF_HUB_OFFLINE = True
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        hub.HF_HUB_OFFLINE = offline
        transformers.logging.set_verbosity(verbosity)


def _model_class(config: Any) -> Any:
    """The one that the file names; else the language model, or failing that the bare model."""
    if config.architectures:
        found = getattr(transformers, config.architectures[0], None)
        if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
            raise _unknown(f"architecture {config.architectures[0]!r:.60}")
        return found
    for task in ("FOR_IMAGE_TEXT_TO_TEXT_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_CAUSAL_LM_", ""):
        if type(config) in (table := getattr(transformers, f"MODEL_{task}MAPPING")):
            return table[type(config)]
    raise InputError('it has no "architectures", and its model_type has no usual one')


def _tally(model: Any) -> BuiltTransformer:
    config = model.config.get_text_config()
    layers, width = (getattr(config, name, None) for name in ("num_hidden_layers", "hidden_size"))
    if not (isinstance(layers, int) and isinstance(width, int) and layers > 0 and width > 0):
        raise InputError(
            f"a {type(model).__name__} has no single depth and width, as a transformer does; "
            "use `fusedmlp count` on the checkpoint"
        )
    head = getattr(model.get_output_embeddings(), "weight", None)
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    parts = dict.fromkeys(("attention", "mlp", "embedding", "other"), 0)
    multiplied = 0 if head is None else head.numel()
    for name, tensor in model.named_parameters():  # which lists tied weights once
        part = "other"
        if tensor in tables or tensor is head:
            part = "embedding"
        elif _is_matrix(name, tensor):
            multiplied += tensor.numel()
            part = "mlp" if _MLP.search(name) else "attention" if _ATTENTION.search(name) else part
        parts[part] += tensor.numel()

    groups = _expert_groups(model)
    experts = max(map(_experts_in, groups), default=0)
    routed = _experts_per_token(config) if groups else None
    active = flop = None
    if (idle := _idle(model, groups, experts, routed)) is not None:
        active = sum(parts.values()) - sum(size for size, _ in idle)
        if _is_one_stack(model, layers):
            flop = 2 * (multiplied - sum(size for size, matrix in idle if matrix))
    return BuiltTransformer(
        architecture=type(model).__name__,
        layers=layers,
        width=width,
        experts=experts,
        experts_per_token=routed,
        active_parameters=active,
        flop_per_token=flop,
        **parts,
    )


def _is_matrix(name: str, tensor: torch.Tensor) -> bool:
    return tensor.dim() > 1 and not name.endswith("bias")  # experts' biases are stacked too


def _expert_groups(model: nn.Module) -> list[nn.Module]:
    """The modules that hold a layer's routed experts. Shared experts serve every token."""
    groups: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        named = path.endswith(".experts") or type(module).__name__.endswith("Experts")
        inside = path.startswith(tuple(f"{outer}." for outer in groups))
        if named and not inside and "shared" not in path and any(True for _ in module.parameters()):
            groups[path] = module
    return list(groups.values())


def _idle(
    model: nn.Module, groups: list[nn.Module], experts: int, routed: int | None
) -> list[tuple[int, bool]] | None:
    """How much of each tensor a token leaves unused, and whether it is a matrix; None if unsure."""
    if not groups:
        return None if any(_ROUTING.search(name) for name, _ in model.named_parameters()) else []
    if not routed or any(not routed <= _experts_in(group) == experts for group in groups):
        return None
    return [
        (tensor.numel() * (experts - routed) // experts, _is_matrix(name, tensor))
        for group in groups
        for name, tensor in group.named_parameters()
    ]


def _experts_in(group: nn.Module) -> int:
    """Experts are a list of modules, or weights with one more dimension."""
    if isinstance(group, nn.ModuleList | nn.ModuleDict):
        return len(group)
    return getattr(group, "num_experts", None) or len(next(group.parameters()))


def _experts_per_token(config: Any) -> int | None:
    holders = (config, getattr(config, "ffn_config", None))
    values = (getattr(holder, key, None) for holder in holders for key in _ROUTED_KEYS)
    return next((value for value in values if isinstance(value, int)), None)


def _is_one_stack(model: Any, layers: int) -> bool:
    """Not so with a vision tower, an encoder and a decoder, or one layer used again and again."""
    stacks = [one for one in model.modules() if isinstance(one, nn.ModuleList)]
    alone = model.config.get_text_config() is model.config and not model.config.is_encoder_decoder
    everywhere = model.named_modules(remove_duplicate=False)
    linears = [one.weight for _, one in everywhere if isinstance(one, nn.Linear)]
    once = layers in map(len, stacks) and len(linears) == len(set(linears))
    return alone and once and model.main_input_name == "input_ids"
