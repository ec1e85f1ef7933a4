"""Draw the README's wide-against-deep plot from its record: `python -m bench.readme_plot`."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from bench.journal import ROOT
from fusedmlp.cli import app
from fusedmlp.files import write_atomically
from fusedmlp.latency.records import read_run
from fusedmlp.reports.bench_plot import draw
from fusedmlp.reports.bench_verdict import print_verdict

RECORD = ROOT / "bench" / "results" / "wide-against-deep.json"
PICTURE = ROOT / "docs" / "wide-against-deep.png"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.readme_plot", description=__doc__)
    parser.add_argument(
        "--measure", action="store_true", help="first replace the record by a run on this machine"
    )
    if parser.parse_args().measure:
        with tempfile.TemporaryDirectory() as folder:
            if status := app.main(["bench", "--seconds", "0.5", "--out", folder]):
                return status
            shutil.copyfile(next(Path(folder).glob("*.json")), RECORD)
    else:
        print_verdict(read_run(RECORD))
    picture = draw(read_run(RECORD))
    assert picture, "a run in which nothing was timed has failed"
    write_atomically(PICTURE, picture)
    print(f"Drew {PICTURE} from {RECORD}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
