"""The project's kernels as compiled code: right, and free of races."""

import contextlib
import io
import re
from functools import partial
from unittest import mock

import pytest

from tests.emulator import project
from tests.emulator.__main__ import main

pytestmark = pytest.mark.emulated
SHARES = 6  # so that pytest's workers can divide the cases


def assert_pass(cases, device, gpu):
    outcomes = [project.run_case(case, device) for case in cases]
    failures = [project.describe(each) for each in outcomes if each.status != "passed"]
    assert not failures, "\n".join(failures)
    assert len(gpu.records) >= len(cases) > 0


@pytest.mark.parametrize(("architecture", "seed"), [(90, 0), (90, 8), (89, 1)])
def test_chosen_chain(architecture, seed):
    with project.emulated(architecture) as (device, gpu):
        assert_pass([project.random_case(device, seed)], device, gpu)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("architecture", "seeds"), [(90, range(10, 14)), (89, range(14, 22))])
def test_random_chains(architecture, seeds):
    with project.emulated(architecture) as (device, gpu):
        assert_pass([project.random_case(device, seed) for seed in seeds], device, gpu)


@pytest.mark.exhaustive
@pytest.mark.parametrize("share", range(SHARES))
def test_every_case_of_the_check(share):
    with project.emulated(90) as (device, gpu):
        assert_pass(project.cases(device)[share::SHARES], device, gpu)


def command(line):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main(line.split())
    return status, [each.split()[:4] for each in printed.getvalue().splitlines()]


def test_the_command_reports_each_configuration_and_fails_on_a_race():
    line = "89 --sizes 16-32x2-4 --dtype tf32 --activation elu --inference"
    status, lines = command(line)
    assert status == 0 and len(lines) > 1
    assert lines == [["passed", "16-32-32-4", "elu", "tf32"]] * len(lines)
    unguarded = partial(project.emulated, rewrite=partial(re.sub, r"bar\.sync\s+0;", ""))
    with mock.patch.object(project, "emulated", unguarded):
        status, lines = command(line)
    assert status == 1 and lines[0][0] == "failed"
