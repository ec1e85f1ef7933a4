"""`fusedmlp transformer`: turns a name, a config.json or options into the model to count."""

import dataclasses
import os
import re
from typing import Annotated, Any

import typer

from fusedmlp.errors import InputError
from fusedmlp.reports import transformer_text as report
from fusedmlp.reports import transformer_times as times
from fusedmlp.reports.console import JsonFlag
from fusedmlp.shapes.config import read_config
from fusedmlp.shapes.parsing import parse_count, parse_counts
from fusedmlp.shapes.published import Published, published_model
from fusedmlp.shapes.transformer import DEFAULT_LAYERS, Transformer, equal_size_transformers

_EXAMPLE = "--layers 12 --width 768 --vocab 50257 --positions 1024"
_BUDGET_EXAMPLE = "--params 800k --vocab 8192 --positions 128"
_MEASURED_VOCABULARY = 8192  # the times are also given for the layers alone, so any will do
_REQUIRED = {"layers": "--layers", "width": "--width", "vocabulary": "--vocab"}


def _number(text: str, *names: str) -> Any:
    return typer.Option(*names, metavar="N", help=text)


def transformer(
    model: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL",
            help="A published model such as gpt2-small or llama3-8b, or a Hugging Face "
            "config.json. Options change it. With no arguments, lists the published models.",
            show_default=False,
        ),
    ] = None,
    layers: Annotated[str | None, _number("Layers, L.")] = None,
    width: Annotated[str | None, _number("Model width, d.")] = None,
    vocabulary: Annotated[
        str | None, _number("Tokens; 8,192 with --params and --measure.", "--vocab", "--vocabulary")
    ] = None,
    positions: Annotated[str | None, _number("Learned positions; 0 or absent if rotary.")] = None,
    heads: Annotated[str | None, _number("Attention heads.")] = None,
    kv_heads: Annotated[str | None, _number("Key-value heads, for grouped queries.")] = None,
    head_width: Annotated[str | None, _number("If it is not d / heads.")] = None,
    mlp_width: Annotated[str | None, _number("If it is not 4d, or 8d/3 when gated.")] = None,
    gated: Annotated[
        bool | None,
        typer.Option("--gated/--no-gated", help="Three matrices in each MLP, as in SwiGLU."),
    ] = None,
    tied: Annotated[
        bool | None,
        typer.Option("--tied/--untied", help="Whether the output reuses the token embedding."),
    ] = None,
    family: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Sets biases, norms, gating and tying: gpt2 (default), bert or llama.",
        ),
    ] = None,
    params: Annotated[
        str | None,
        typer.Option(metavar="BUDGET", help="List shapes with this many non-embedding parameters."),
    ] = None,
    depths: Annotated[
        str | None, typer.Option(metavar="LIST", help="With --params: depths (1,2,4 up to 128).")
    ] = None,
    multiple: Annotated[str | None, _number("With --params: the width multiple (32).")] = None,
    measure: Annotated[
        bool, typer.Option("--measure", help="Time a token on this machine, with random weights.")
    ] = False,
    context: Annotated[str | None, _number("With --measure: tokens in a sequence (128).")] = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="With --measure: float32, float16 or bfloat16."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --measure: cpu, cuda or cuda:N.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Count a transformer exactly, and show what 12·L·d² leaves out."""
    fields = _counts(
        layers=layers,
        width=width,
        vocabulary=vocabulary,
        positions=positions,
        heads=heads,
        kv_heads=kv_heads,
        head_width=head_width,
        mlp_width=mlp_width,
    )
    fields |= {name: flag for name, flag in [("gated", gated), ("tied", tied)] if flag is not None}
    if model and family:
        raise InputError("a model has its own family; give a model or --family, not both")
    if not measure and (context, dtype, device) != (None, None, None):
        raise InputError("--context, --dtype and --device go with --measure")
    source = _source(" ".join(model)) if model else None
    if params is not None:
        budget = parse_count(params, "non-embedding budget")
        if measure and source is None:
            fields.setdefault("vocabulary", _MEASURED_VOCABULARY)
        models = equal_size_transformers(
            budget,
            _design(source, family, fields),
            DEFAULT_LAYERS if depths is None else parse_counts(depths, "depths"),
            multiple=parse_count(multiple or "32", "width multiple"),
        )
        asked = parse_counts(depths, "depths") if depths else []
        measured = times.measure(models, context, dtype, device) if measure else None
        return report.equal_sizes(budget, models, asked, measured, as_json)
    if depths is not None or multiple is not None:
        raise InputError(f"--depths and --multiple go with a budget, as in {_BUDGET_EXAMPLE}")
    if source and fields:
        changed = dataclasses.replace(_by_formula(source), **fields)
        source = Published(f"{source.name}, changed", changed, source.exact)
    elif fields or family:
        source = Published("this model", _build(family, fields, _EXAMPLE))
    if source is None and measure:
        raise InputError(f"--measure needs a model or a budget, as in {_BUDGET_EXAMPLE}")
    if source is None:
        return report.published(as_json)
    measured = times.measure([_by_formula(source)], context, dtype, device) if measure else None
    report.one_model(source, measured, as_json)


def _by_formula(source: Published) -> Transformer:
    if not isinstance(source.model, Transformer):
        raise InputError(
            f"{source.name} is a {source.model.architecture}, which options cannot change or "
            "time; count an edited config.json, or describe a model with --family"
        )
    return source.model


def _counts(**typed: str | None) -> dict[str, Any]:
    rotary = typed["positions"] in ("0", "rotary")
    return {
        name: 0 if name == "positions" and rotary else parse_count(text, _title(name))
        for name, text in typed.items()
        if text is not None
    }


def _title(field: str) -> str:
    name = field.replace("_", " ").replace("kv", "key-value").replace("mlp", "MLP")
    return f"number of {name}" if name.endswith("s") else name


def _source(text: str) -> Published:
    """A name wins over a folder of that name, which can be given as ./NAME."""
    if not re.search(r"[/\\]|\.json$", text, re.IGNORECASE):
        try:
            return published_model(text)
        except InputError:
            if not os.path.exists(text):
                raise
    elif re.fullmatch(r"[\w-]+/[\w.-]+(?<!\.json)", text) and not os.path.exists(text):
        raise InputError(
            f"there is no file or folder {text}; for a hub model, give its config.json"
        )
    return Published(text, read_config(text))


def _design(source: Published | None, family: str | None, fields: dict[str, Any]) -> Transformer:
    """The model whose depth and width a budget will replace."""
    if fixed := sorted(fields.keys() & {"layers", "width", "head_width", "mlp_width"}):
        raise InputError(
            f"--params chooses the sizes, so leave out --{fixed[0].replace('_', '-')}; "
            f"write {_BUDGET_EXAMPLE}, and --depths 6,12 to set the depths"
        )
    if source:
        return dataclasses.replace(_by_formula(source), **fields)
    placeholders = {"layers": 1, "width": fields.get("heads", 1)}
    return _build(family, placeholders | fields, _BUDGET_EXAMPLE)


def _build(family: str | None, fields: dict[str, Any], example: str) -> Transformer:
    if missing := [option for name, option in _REQUIRED.items() if name not in fields]:
        raise InputError(f"give {' and '.join(missing)} too, as in: fusedmlp transformer {example}")
    return Transformer.of_family(family or "gpt2", **fields)
