"""`fusedmlp transformer --measure`: the times for each token, and their table."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from fusedmlp.errors import InputError
from fusedmlp.reports.counting import say, show_table
from fusedmlp.shapes.parsing import parse_count
from fusedmlp.shapes.transformer import Transformer
from fusedmlp.wording import plural

DEFAULT_CONTEXT = 128


@dataclass(frozen=True)
class Measurement:
    models: Sequence[Transformer]
    hardware: str
    record: dict[str, Any]  # the JSON's "measured"


def measure(
    models: Sequence[Transformer], context: str | None, dtype: str | None, device: str | None
) -> Measurement:
    positions = models[0].positions
    tokens = min(DEFAULT_CONTEXT, positions or DEFAULT_CONTEXT)
    if context is not None:
        tokens = parse_count(context, "context")
    if 0 < positions < tokens:
        raise InputError(f"--context {tokens:,} is past the model's {positions:,} positions")

    from fusedmlp.latency import environment
    from fusedmlp.latency.transformers import time_transformers

    where, kind = environment.resolve_device(device), environment.resolve_dtype(dtype or "float32")
    times = time_transformers(models, tokens, kind, where)
    machine = environment.describe_environment(where)
    record = {
        "context": tokens,
        "dtype": environment.dtype_name(kind),
        "environment": asdict(machine),
        "times": [
            {"layers": model.layers, "width": model.width, **asdict(time)}
            for model, time in zip(models, times, strict=True)
        ],
    }
    return Measurement(models, machine.describe_hardware(), record)


def show(measurement: Measurement) -> None:
    record = measurement.record
    context, times = plural(record["context"], "token"), record["times"]
    say("", f"Microseconds per token in {record['dtype']} on {measurement.hardware}", "")
    columns = ("next_token_layers_us", "next_token_us", "sequence_us")
    show_table(
        ["L × d", ">next token, layers only", ">next token", ">in a sequence"],
        [
            [f"{one['layers']} × {one['width']}", *(_time(one[name]) for name in columns)]
            for one in times
        ],
    )
    say(
        f"Next token: one call for the last of {context}, with the others cached. "
        f"In a sequence: one call for all {context}."
    )
    if len(times) > 1:
        first, last = times[0], times[-1]
        ratio = last["next_token_layers_us"] / first["next_token_layers_us"]
        size = measurement.models[-1].matrices / measurement.models[0].matrices
        say(
            f"For the next token, {plural(last['layers'], 'layer')} take {ratio:.1f}× the time of "
            f"{first['layers']}, for {size:.1f}× the FLOP."
        )


def _time(microseconds: float) -> str:
    return f"{microseconds:,.0f}" if microseconds >= 100 else f"{microseconds:.3g}"
