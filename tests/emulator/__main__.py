"""Check compiled kernels in the emulator: the cases of `fusedmlp check`, or other chains."""

import argparse
import os
import sys

from tests.emulator import native
from tests.emulator.targets import TARGETS


def sizes(text: str) -> tuple[int, ...]:
    """Such as 32-256-4, or 63-256x8-4 for eight hidden layers."""
    parts = (part.partition("x") for part in text.replace("×", "x").split("-"))
    found = tuple(int(size) for size, _, times in parts for _ in range(int(times or 1)))
    if len(found) < 2 or min(found) < 1:
        raise ValueError(text)
    return found


def main(arguments: list[str] | None = None) -> int:
    if obstacle := native.obstacle():
        sys.exit(obstacle)
    os.environ.pop("TRITON_INTERPRET", None)  # before any kernel is defined
    os.environ.setdefault("TRITON_CACHE_MANAGER", "tests.triton_cache:Manager")
    from tests.emulator import project

    parser = argparse.ArgumentParser("python -m tests.emulator", description=__doc__)
    parser.add_argument("architecture", type=int, choices=TARGETS)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--quick", action="store_true", help="as in `fusedmlp check`")
    which.add_argument("--sizes", type=sizes, help="every configuration for this chain")
    which.add_argument("--random", type=int, metavar="N", help="one for each of N random chains")
    parser.add_argument("--ensembles", action="store_true", help="random chains with members")
    parser.add_argument("--operands", action="store_true", help="give the random chains some")
    parser.add_argument("--seed", type=int, default=0, help="of the first random chain")
    parser.add_argument("--exact-sums", action="store_true", help="ideal tensor cores")
    chain = parser.add_argument_group("with --sizes")
    chain.add_argument("--dtype", choices=("float16", "bfloat16", "float32", "tf32"))
    chain.add_argument("--activation", choices=project.ACTIVATIONS)
    chain.add_argument("--autocast", action="store_const", const=True, help="fp32 parameters")
    chain.add_argument("--order", type=int, choices=(1, 2), help="of the derivatives in a loss")
    for flag, name in (
        ("--inference", "training"),
        ("--no-bias", "bias"),
        ("--no-input-gradient", "input_gradient"),
    ):
        chain.add_argument(flag, action="store_const", const=False, dest=name)
    given = parser.parse_args(arguments)
    names = "dtype", "activation", "autocast", "training", "bias", "input_gradient", "order"
    options = {name: value for name in names if (value := getattr(given, name)) is not None}
    if options and not given.sizes:
        parser.error("the options of a chain need --sizes")

    failed = False
    with project.emulated(given.architecture, hardware_sums=not given.exact_sums) as (device, _):
        if given.sizes:
            todo = [(case, "") for case in project.cases_of(device, given.sizes, **options)]
        elif given.random is not None:
            seeds = range(given.seed, given.seed + given.random)
            draw = project.random_case_with_operands if given.operands else project.random_case
            draw = project.random_ensemble if given.ensembles else draw
            todo = [(draw(device, seed), f" (seed {seed})") for seed in seeds]
        else:
            todo = [(case, "") for case in project.cases(device, quick=given.quick)]
        for case, origin in todo:
            outcome = project.run_case(case, device)
            failed |= outcome.status != "passed"
            line, _, more = project.describe(outcome).partition("\n")
            print(line + origin, flush=True)
            if more:  # each faulty instruction
                print(more, file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
