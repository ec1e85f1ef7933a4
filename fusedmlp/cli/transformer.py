"""`fusedmlp transformer`: turns a name, a config.json or options into the model to count."""

import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from fusedmlp.cli.run_options import DEVICE, DTYPE, argument, flag, option, texts, with_options
from fusedmlp.errors import InputError
from fusedmlp.reports import transformer_text as report
from fusedmlp.reports.console import JsonFlag, print_json
from fusedmlp.shapes import transformer as shapes
from fusedmlp.shapes.config import read_config
from fusedmlp.shapes.parsing import parse_count, parse_counts
from fusedmlp.shapes.published import Published, published_model
from fusedmlp.shapes.transformer import Transformer

_EXAMPLE = "--layers 12 --width 768 --vocab 50257 --positions 1024"
_BUDGET_EXAMPLE = "--params 800k --vocab 8192 --positions 128"
_A_BUDGET = f"a budget, as in {_BUDGET_EXAMPLE}"
_VOCABULARY = 8192  # of shapes that are timed or trained, where none is given
_MEASURED_CONTEXT, _TRAINED_CONTEXT = 128, 32
_IN_A_LAYER = ("heads", "kv_heads", "head_width", "mlp_width")
_SIZES = ("layers", "width", "vocabulary", "positions", *_IN_A_LAYER)
_MODEL = (
    "A published model such as gpt2-small or llama3-8b, or a Hugging Face config.json. Options "
    "change it. With no arguments, lists the published models."
)
_REQUIRED = {"layers": "--layers", "width": "--width", "vocabulary": "--vocab"}
_TOKENS = "Tokens; 8,192 if --params is timed or trained."
_VOCAB = typer.Option("--vocab", "--vocabulary", metavar="N", help=_TOKENS, rich_help_panel="Model")
_GATED = flag("Model", "--gated/--no-gated", "Three matrices in each MLP, as in SwiGLU.")
_TIED = flag("Model", "--tied/--untied", "Whether the output reuses the token embedding.")
_MEASURE = flag("Running", "--measure", "Time a token on this machine, with random weights.")
_TRAIN = option("Running", "FILE", "Train each shape on this text, and give its held-out loss.")
_OUT = option("Running", "FOLDER", "With --train: for the record and the plot.", "results")
_DESIGN = texts(
    "Model",
    layers=("N", "Layers, L."),
    width=("N", "Model width, d."),
    positions=("N", "Learned positions; 0 or absent if rotary."),
    heads=("N", "Attention heads."),
    kv_heads=("N", "Key-value heads, for grouped queries."),
    head_width=("N", "If it is not d / heads."),
    mlp_width=("N", "If it is not 4d, or 8d/3 when gated."),
    family=("NAME", "Sets biases, norms, gating and tying: gpt2, bert or llama.", "gpt2"),
    params=("BUDGET", "List shapes with this many non-embedding parameters."),
    depths=("LIST", "With --params: depths.", "1,2,4 to 128"),
    multiple=("N", "With --params: the width multiple.", "32"),
)
_RUNNING = texts(
    "Running",
    steps=("N", "With --train: steps for each shape.", "600"),
    context=("N", "Tokens in a sequence.", "128 with --measure, 32 with --train"),
    dtype=DTYPE,
    device=DEVICE,
)


@with_options(_DESIGN, _RUNNING)
def transformer(
    model: Annotated[list[str] | None, argument("MODEL", _MODEL)] = None,
    vocabulary: Annotated[str | None, _VOCAB] = None,
    gated: Annotated[bool | None, _GATED] = None,
    tied: Annotated[bool | None, _TIED] = None,
    measure: Annotated[bool, _MEASURE] = False,
    train: Annotated[Path | None, _TRAIN] = None,
    out: Annotated[Path | None, _OUT] = None,
    as_json: JsonFlag = False,
    **given: Any,
) -> None:
    """Count a transformer exactly, and time or train shapes of equal size."""
    typed = {name: value for name, value in (locals() | given).items() if value is not None}
    family, params, context, device = (given[k] for k in ("family", "params", "context", "device"))
    fields: dict[str, Any] = {name: _size(name, typed[name]) for name in _SIZES if name in typed}
    fields |= {name: typed[name] for name in ("gated", "tied") if name in typed}
    runs = measure or train is not None
    for options, needed, cause in (
        (("context", "device"), runs, "--context and --device go with --measure or --train"),
        (("dtype",), measure, "--dtype goes with --measure; --train runs in float32"),
        (("steps", "out"), train, "--steps and --out go with --train"),
        (("depths", "multiple"), params, f"--depths and --multiple go with {_A_BUDGET}"),
        (("family",), not model, "a model has its own family; give a model or --family, not both"),
    ):
        if not needed and not typed.keys().isdisjoint(options):
            raise InputError(cause)
    source = _source(" ".join(model)) if model else None
    if runs and not (source or fields or family or params):
        raise InputError(f"{'--measure' if measure else '--train'} needs a model or {_A_BUDGET}")
    if train and not source:
        fields.setdefault("positions", _context(context, _TRAINED_CONTEXT, 0))

    models: Sequence[Transformer] = []
    step = parse_count(given["multiple"] or "32", "width multiple")
    if params is not None:
        budget = parse_count(params, "non-embedding budget")
        if runs and source is None:
            fields.setdefault("vocabulary", _VOCABULARY)
        asked = parse_counts(typed["depths"], "depths") if "depths" in typed else []
        like, listed = _design(source, family, fields), asked or shapes.DEFAULT_LAYERS
        models = shapes.equal_size_transformers(budget, like, listed, multiple=step)
        document = report.equal_sizes_record(budget, models, asked)
        print_counts: Callable[[], None] = partial(report.print_equal_sizes, models, document)
    else:
        if source and fields:
            changed = dataclasses.replace(_by_formula(source), **fields)
            source = Published(f"{source.name}, changed", changed, source.exact)
        elif fields or family:
            source = Published("this model", _build(family, fields, _EXAMPLE))
        models = [_by_formula(source)] if source and runs else []
        document = report.published_record(source)
        print_counts = partial(report.print_model, source) if source else report.print_published
    if runs and models[0].pooler:
        raise InputError("only models that generate tokens are timed or trained, and BERT does not")

    def show() -> None:
        if as_json:
            return print_json(document)
        print_counts()
        if measure:
            report.print_times(models, document["measured"])
        if train:
            from fusedmlp.reports.transformer_losses import print_losses  # loads matplotlib

            print_losses(document)

    if measure:
        tokens = _context(context, _MEASURED_CONTEXT, models[0].positions)
        from fusedmlp.latency.transformers import time_transformers  # loads torch

        dtype = given["dtype"] or "float32"
        document["measured"] = time_transformers(models, tokens, dtype, device)
    if train is None:
        return show()
    families = models, shapes.equal_total_transformers(models, step) if params else []
    count = parse_count(typed.get("steps", "600"), "number of steps")
    tokens = _context(context, _TRAINED_CONTEXT, models[0].positions)
    from fusedmlp.cli.transformer_training import train_and_save

    train_and_save(document, families, train, count, tokens, device, out or Path("results"), show)


def _context(typed: str | None, usual: int, positions: int) -> int:
    tokens = min(usual, positions or usual) if typed is None else parse_count(typed, "context")
    if 0 < positions < tokens:
        raise InputError(f"--context {tokens:,} is past the model's {positions:,} positions")
    return tokens


def _by_formula(source: Published) -> Transformer:
    if not isinstance(source.model, Transformer):
        raise InputError(
            f"{source.name} is a {source.model.architecture}, which options cannot change or "
            "run; count an edited config.json, or describe a model with --family"
        )
    return source.model


def _size(field: str, text: str) -> int:
    if field == "positions" and text in ("0", "rotary"):
        return 0
    name = field.replace("_", " ").replace("kv", "key-value").replace("mlp", "MLP")
    return parse_count(text, f"number of {name}" if name.endswith("s") else name)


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
