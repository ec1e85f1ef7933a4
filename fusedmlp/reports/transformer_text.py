"""What `fusedmlp transformer` prints."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from fusedmlp.latency.records import Environment
from fusedmlp.reports.counting import aspect, say, show_shares, show_table
from fusedmlp.shapes.published import PUBLISHED, Published
from fusedmlp.shapes.tally import percent
from fusedmlp.shapes.transformer import BuiltTransformer, Transformer
from fusedmlp.wording import duration, plural

# Past this ratio of totals, a comparison of "equal size" models is not one of equal size.
_WIDE_SPREAD = 1.25
_COUNTS = (
    *("parameters", "rule_of_thumb", "attention", "mlp", "embedding", "other"),
    *("aspect_ratio", "active_parameters", "flop_per_token"),
)
_FLOP_MEANS = "forward, without the attention to other tokens"


def print_model(entry: Published) -> None:
    model, total = entry.model, entry.model.parameters
    say(f"{entry.name}: {plural(model.layers, 'layer')} of width {model.width}", _design(model), "")
    if isinstance(model, Transformer):
        mlp, rest = f"MLP, {model.hidden_units} wide", "biases, norms" + ", pooler" * model.pooler
    else:
        mlp, rest = "MLP and experts" if model.experts else "MLP", "norms and the rest"
    parts = {
        "attention": model.attention,
        mlp: model.mlp,
        "embeddings": model.embedding,
        rest: model.other,
    }
    show_shares(["part"], [([name], n) for name, n in parts.items()])
    say(
        f"Exact count: {total:,}" if entry.exact else f"Count: {_total(entry)}, from its paper",
        *_per_token(model),
        f"12·L·d²: {model.rule_of_thumb:,} ({percent(model.rule_of_thumb, total)} of that), "
        f"or {model.rule_of_thumb + model.embedding:,} with the embeddings",
        f"Aspect ratio d/L: {aspect(model.aspect_ratio)}; {_published_range()}",
        "",
    )
    _show_beside_published(entry)


def _per_token(model: Transformer | BuiltTransformer) -> list[str]:
    lines, active = [], model.active_parameters
    if active is None:
        lines.append("Active for a token: not known, as its routing could not be read")
    elif active < model.parameters:
        lines.append(f"Active for a token: {active:,} ({percent(active, model.parameters)})")
    if model.flop_per_token is not None:
        lines.append(f"FLOP per token: {model.flop_per_token:,}, {_FLOP_MEANS}")
    return lines


def print_published() -> None:
    _show_beside_published(None)
    say("Give a model's name, a config.json, or --layers, --width and --vocab to count one.")


def print_equal_sizes(models: Sequence[Transformer], document: dict[str, Any]) -> None:
    budget, totals = document["budget"], [model.parameters for model in models]
    say(f"Shapes nearest to {budget:,} non-embedding parameters", _design(models[0]), "")
    standard = all(model.matrices == model.rule_of_thumb for model in models)
    show_table(
        [
            "L × d",
            ">d/L",
            ">12·L·d²" if standard else ">matrices",
            ">of budget",
            ">+ embeddings",
            ">their share",
            ">exact total",
            ">FLOP/token",
        ],
        [
            [
                f"{model.layers} × {model.width}",
                aspect(model.aspect_ratio),
                f"{model.matrices:,}",
                percent(model.matrices, budget, 1),
                f"{model.matrices + model.embedding:,}",
                percent(model.embedding, model.matrices + model.embedding),
                f"{model.parameters:,}",
                _rounded(model.flop_per_token),
            ]
            for model in models
        ],
    )
    say(f"The exact total adds biases and norms. For d/L, {_published_range()}.")
    hint = "" if "measured" in document else " --measure times each shape."
    say(f"FLOP are {_FLOP_MEANS}.{hint}")
    if narrow := document["too_narrow"]:
        depths = ", ".join(map(str, narrow))
        say(f"Left out as too narrow: depth {depths}. A smaller --multiple allows narrower shapes.")
    if document["totals_differ"]:
        say(
            f"Warning: the totals differ by {document['spread']:.1f}×, from {min(totals):,} to "
            f"{max(totals):,}. These models are not of equal size once embeddings count."
        )


def print_times(models: Sequence[Transformer], record: dict[str, Any]) -> None:
    context, times = plural(record["context"], "token"), record["times"]
    hardware = Environment(**record["environment"]).describe_hardware()
    say("", f"Time per token in {record['dtype']} on {hardware}", "")
    columns = ("next_token_layers_us", "next_token_us", "sequence_us")
    show_table(
        ["L × d", ">next token, layers only", ">next token", ">in a sequence"],
        [
            [f"{t['layers']} × {t['width']}", *(duration(t[name]) for name in columns)]
            for t in times
        ],
    )
    say(
        f"Next token: one call for the last of {context}, with the others cached. "
        f"In a sequence: one call for all {context}."
    )
    if len(times) > 1:
        ratio = times[-1]["next_token_layers_us"] / times[0]["next_token_layers_us"]
        first, *_, last = models
        say(
            f"For the next token, {plural(last.layers, 'layer')} take {ratio:.1f}× the time of "
            f"{first.layers}, for {last.matrices / first.matrices:.1f}× the FLOP."
        )


def _design(model: Transformer | BuiltTransformer) -> str:
    if isinstance(model, BuiltTransformer):
        routed = f"{model.experts_per_token} of " if model.experts_per_token else ""
        experts = f", {routed}{model.experts} experts in a layer" if model.experts else ""
        return f"{model.architecture}{experts}"
    facts = [
        f"{model.vocabulary:,} {'tied' if model.tied else 'untied'} tokens",
        plural(model.positions, "position") if model.positions else "no learned positions",
    ]
    if model.gated:
        facts.append("gated MLP")
    if model.heads and model.kv_heads and model.kv_heads < model.heads:
        facts.append(f"{model.heads // model.kv_heads} heads per key-value head")
    if model.pooler:
        facts.append("with the pooler and no task head")
    return ", ".join(facts)


def _show_beside_published(subject: Published | None) -> None:
    entries = {*PUBLISHED, subject} if subject else PUBLISHED
    show_table(
        ["", "model", "L × d", ">d/L", ">12·L·d²", ">parameters", ">active", ">embedding"],
        [
            [
                "→" if entry == subject else "",
                entry.name if len(entry.name) <= 20 else "this model",
                f"{entry.model.layers} × {entry.model.width}",
                aspect(entry.model.aspect_ratio),
                _rounded(entry.model.rule_of_thumb),
                _total(entry),
                _active(entry.model),
                percent(entry.model.embedding, entry.model.parameters),
            ]
            for entry in sorted(entries, key=lambda entry: (entry.model.parameters, entry.name))
        ],
    )


def _active(model: Transformer | BuiltTransformer) -> str:
    active = model.active_parameters
    return "?" if active is None else "all" if active == model.parameters else _rounded(active)


def _total(entry: Published) -> str:
    total = entry.model.parameters
    return f"{total:,}" if entry.exact else f"about {_rounded(total)}"


def _rounded(number: int) -> str:
    for unit, size in (("T", 10**12), ("B", 10**9), ("M", 10**6), ("k", 10**3)):
        if number >= 0.9995 * size:
            return f"{number / size:.3g}{unit}"
    return str(number)


def _published_range() -> str:
    ratios = [entry.model.aspect_ratio for entry in PUBLISHED]
    return f"the published models lie between {aspect(min(ratios))} and {aspect(max(ratios))}"


def published_record(subject: Published | None = None) -> dict[str, Any]:
    """The published models, after the fields of the one that is set beside them."""

    def record(entry: Published) -> dict[str, Any]:
        return {"name": entry.name, "exact": entry.exact, **model_record(entry.model)}

    return (record(subject) if subject else {}) | {"published": list(map(record, PUBLISHED))}


def equal_sizes_record(
    budget: int, models: Sequence[Transformer], asked: Sequence[int]
) -> dict[str, Any]:
    spread = max(model.parameters for model in models) / min(model.parameters for model in models)
    return {
        "budget": budget,
        "shapes": list(map(model_record, models)),
        "spread": spread,
        "totals_differ": spread > _WIDE_SPREAD,
        "too_narrow": sorted(set(asked) - {model.layers for model in models}),
    }


def model_record(model: Transformer | BuiltTransformer) -> dict[str, Any]:
    record = {name: getattr(model, name) for name in _COUNTS} | dataclasses.asdict(model)
    record["embedding_share"] = model.embedding / model.parameters
    return record | {"mlp_width": model.hidden_units} if isinstance(model, Transformer) else record
