"""`fusedmlp export`: a saved model as a file that runs without this package."""

from pathlib import Path
from typing import Annotated

import typer

from fusedmlp.cli import data_options as options
from fusedmlp.errors import InputError
from fusedmlp.files import write_atomically
from fusedmlp.reports.console import JsonFlag, print_json
from fusedmlp.reports.counting import say
from fusedmlp.wording import plural

_FORMAT = "onnx, or pt2 for torch.export. Default: by the ending of --out, or onnx."
_RAW = "ONNX that takes each column by name, and gives the answer."
_OUT = "Where to write. Default: FOLDER/model.onnx."
_RAW_INPUTS = {
    "number": "float64, with NaN for a gap",
    "date": "seconds since 1970 in float64, with NaN for a gap",
    "category": "strings",
}


def export(
    folder: options.ResultFolder,
    format: Annotated[str | None, typer.Option(metavar="NAME", help=_FORMAT)] = None,
    raw: Annotated[bool, typer.Option("--raw", help=_RAW)] = False,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help=_OUT)] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
    json: JsonFlag = False,
) -> None:
    """Write a saved model as ONNX or a torch.export file, and check it against the model."""
    from fusedmlp.data.table import listing
    from fusedmlp.deployment import exporting
    from fusedmlp.deployment.folder import prepare_output
    from fusedmlp.deployment.saved import load

    kind = (format or ("pt2" if out and out.suffix.lower() == ".pt2" else "onnx")).lower()
    if kind not in exporting.FORMATS:
        raise InputError(f"--format must be onnx or pt2, not {format!r:.40}")
    if raw and kind != "onnx":
        raise InputError("--raw needs --format onnx, since torch.export takes no text")
    saved, path = load(folder), out or folder / f"model.{kind}"
    prepare_output(path, folder, overwrite=overwrite)
    exported = exporting.export(saved, kind, raw=raw)
    write_atomically(path, exported.content)

    inputs, outputs = exported.inputs, exported.outputs
    if json:
        head = {"format": "fusedmlp-export", "format_version": 1, "file": str(path), "kind": kind}
        check = {"checked_rows": exported.rows, "largest_difference": exported.difference}
        print_json({**head, "dtype": exported.dtype, "inputs": inputs, "outputs": outputs, **check})
        return
    say(
        f"Saved {path}. On {exported.rows} random rows it differs from the model by at most "
        f"{exported.difference:.2g}."
    )
    if raw:
        for what, text in _RAW_INPUTS.items():
            if names := [one.name for one in saved.encoder.features if one.kind == what]:
                say(f"It takes [rows] of {text}: {listing(names, 12)}.")
        say(f"It returns {listing(outputs, 12)}.")
        return
    say(
        f"It takes [rows, {len(inputs):,}] in {exported.dtype}: {listing(inputs, 8)}.",
        f"It returns {plural(len(outputs), 'logit' if saved.heads else 'value')} a row: "
        f"{listing(outputs, 12)}.",
    )
    if inputs != saved.encoder.names:
        say("fusedmlp.load(folder).encode(rows) makes those inputs, as encoding.json describes.")
