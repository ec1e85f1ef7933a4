"""The command for a process of its own, without what takes longer than a test's training."""

import sys

from fusedmlp.cli.app import main
from fusedmlp.reports import select_output
from fusedmlp.selection import objective
from fusedmlp.selection.scoring import baselines, costs, serving


def run():
    costs.DEFAULT_SECONDS = serving._SECONDS = 0.001
    objective.baseline_answers = lambda problem, *_: baselines.constant_answers(problem)
    select_output.draw = lambda report: b""
    sys.exit(main(sys.argv[1:]))


if __name__ == "__main__":
    run()
