"""`fusedmlp predict`: a saved model's answer for each row of a file."""

import csv
import io
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import typer

from fusedmlp.cli import data_options as options
from fusedmlp.errors import InputError
from fusedmlp.files import write_atomically
from fusedmlp.reports.console import JsonFlag, print_json, visible, warn
from fusedmlp.reports.counting import say
from fusedmlp.wording import plural

_FILE = "Raw rows, in any format of `select`."
_KEEP = "Copy a column, such as an identifier, to the output."
_PROBABILITIES = "Add the probability of each class."
_OUT = "Write the CSV here, and do not print it."
# A spreadsheet runs a cell that starts so, unless it is a number. One that splits at another
# separator than ours ignores our quotes, and starts cells within ours.
_FORMULA = re.compile(
    r"(\A(?![+-]?(\d[\d.,]*|\.\d+)([eE][+-]?\d+)?\Z)|(?<=[;|\t\r\n]))"
    r'(?=[^\S\t\r\n]*(?:"[^\S\t\r\n]*)*[-=+@＝＋－＠])'
)


def predict(
    folder: options.ResultFolder,
    file: Annotated[Path, typer.Argument(metavar="FILE", help=_FILE)],
    keep: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help=_KEEP)] = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help=_PROBABILITIES)] = False,
    device: Annotated[str, typer.Option(metavar="NAME", help="cpu, cuda or cuda:N.")] = "cpu",
    encoding: options.Encoding = None,
    decimal: options.Decimal = None,
    dates: options.Dates = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help=_OUT)] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
    json: JsonFlag = False,
) -> None:
    """Predict a label or a value for each row of a file, with a saved model."""
    from fusedmlp.data.cells import as_written
    from fusedmlp.deployment.folder import prepare_output
    from fusedmlp.deployment.saved import load

    saved = load(folder, device=device)
    if probabilities and not saved.heads:
        raise InputError("--probabilities needs a model of classes, and this one predicts values")
    if out is not None:
        if out.exists() and file.exists() and out.samefile(file):
            raise InputError(f"--out {out} is the file of rows itself; choose another")
        prepare_output(out, folder, overwrite=overwrite)
    table, x, doubts = saved.read(file, encoding=encoding, decimal=decimal, dates=dates)
    places = table.positions(keep or (), "--keep")
    kept = [(table.name(place), as_written(table.frame[place])) for place in places]
    outputs, targets = saved.outputs(x), saved.targets
    answers = [one.tolist() for one in saved.answers(outputs)]
    chances = saved.probabilities(outputs) if probabilities else []
    for doubt in doubts:
        warn(f"warning: {doubt}")

    names = [f"predicted {name}" if name in dict(kept) else name for name in targets]
    columns = [*kept, *zip(names, answers, strict=True), *chances]
    if out is not None:
        write_atomically(out, _csv(columns).encode("utf-8-sig"))  # Excel needs the mark
    if json:
        rows = answers[0] if len(answers) == 1 else list(zip(*answers, strict=True))
        head = {"format": "fusedmlp-predictions", "format_version": 1, "targets": targets}
        asked = {"probabilities": dict(chances), "kept": dict(kept)}
        print_json({**head, "predictions": rows, **asked, "warnings": doubts})
    elif out is not None:
        say(f"Saved {plural(len(x), 'prediction')} in {out}")
    elif sys.stdout.isatty():
        print(*map(visible, _csv(columns).split("\n")), sep="\n", end="")
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # no label may turn into question marks
        print(_csv(columns), end="")


def _csv(columns: list[tuple[str, list[Any]]]) -> str:
    def safe(cell: Any) -> Any:
        return _FORMULA.sub("'", cell) if isinstance(cell, str) else cell

    lines: list[str] = []
    # Some versions of csv quote a lone \r only if the line ends have one.
    writer = csv.writer(SimpleNamespace(write=lines.append), lineterminator="\r\n")
    rows = zip(*([name, *values] for name, values in columns), strict=True)
    writer.writerows(map(safe, row) for row in rows)
    return "".join(line[:-2] + "\n" for line in lines)
