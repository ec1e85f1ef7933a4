"""`fusedmlp transformer --train`: progress, the files, and what an interruption keeps."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from fusedmlp.files import prepare_folder, write_atomically, write_new
from fusedmlp.latency.environment import describe_environment, resolve_device
from fusedmlp.latency.transformers import common_head_width
from fusedmlp.reports.console import warn
from fusedmlp.reports.progress import progress_bars
from fusedmlp.reports.transformer_losses import Record, draw, loss_record
from fusedmlp.reports.transformer_text import model_record
from fusedmlp.selection.study import language
from fusedmlp.shapes.transformer import Transformer


def train_and_save(
    document: Record,
    families: tuple[Sequence[Transformer], Sequence[Transformer]],
    path: Path,
    steps: int,
    context: int,
    device: str | None,
    out: Path,
    show: Callable[[], None],
) -> None:
    """Add the losses to `document`. Whatever ends the run, what finished is shown and saved."""
    listed, equal_total = families
    losses: dict[Transformer, list[float]] = {model: [] for model in (*listed, *equal_total)}
    text, where = language.read_text(path, listed[0].vocabulary, context), resolve_device(device)
    prepare_folder(out)
    document |= {"format": "fusedmlp-transformer", "format_version": 1}
    document["trained"] = {
        "text": str(path),
        "train_tokens": len(text.train),
        "held_out_tokens": text.held_out[:, 1:].numel(),
        "known_words": text.known,
        "unknown_share": float((text.held_out[:, 1:] == 0).double().mean()),
        "frequency_loss": text.frequency_loss,
        "steps": steps,
        "sequences": language.SEQUENCES,
        "context": context,
        "head_width": common_head_width(list(losses)),
        "environment": asdict(describe_environment(where)),
    }
    if equal_total:
        document["equal_total"] = list(map(model_record, equal_total))
    records = [*document.get("shapes", [document]), *document.get("equal_total", [])]
    file, wanted = None, out / f"transformer-{datetime.now(UTC):%Y-%m-%dT%H%M%S}.json"
    try:
        with progress_bars(log_lines=10) as progress:
            for model, loss in language.train_transformers([*losses], text, steps, where, progress):
                losses[model].append(loss)
                for record, one in zip(records, (*listed, *equal_total), strict=True):
                    record |= loss_record(losses[one])
                document["trained"]["complete"] = min(map(len, losses.values())) == len(
                    language.SEEDS
                )
                file = file or write_new(wanted, b"")
                write_atomically(file, json.dumps(document, indent=2).encode())
    finally:
        if file:
            show()
            warn(f"Records: {file}")
            warn(f"Plot:    {write_new(file.with_suffix('.png'), draw(document))}")
