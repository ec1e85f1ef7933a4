"""The project's kernels as compiled code: right, and free of races."""

import contextlib
import io
import re
from collections import Counter
from functools import cache, partial
from unittest import mock

import pytest
import torch

from fusedmlp.kernels import hazards
from fusedmlp.kernels.chain import uniform_call
from fusedmlp.kernels.planning.tilings import FEW_ROWS, candidates
from fusedmlp.kernels.program import Program
from fusedmlp.trust.samples import random_sample
from tests.emulator import coverage, project
from tests.emulator.__main__ import main

pytestmark = pytest.mark.emulated
SHARES = 24  # small ones, or a run ends with one of pytest's workers idle for minutes


def assert_pass(cases, device, gpu):
    outcomes = [project.run_case(case, device) for case in cases]
    failures = [project.describe(each) for each in outcomes if each.status != "passed"]
    assert not failures, "\n".join(failures)
    assert len(gpu.records) >= len(cases) > 0


@pytest.mark.parametrize(("architecture", "seed"), [(90, 0), (90, 8), (89, 1), (120, 1)])
def test_chosen_chain(architecture, seed):
    with project.emulated(architecture) as (device, gpu):
        assert_pass([project.random_case(device, seed)], device, gpu)


def test_a_loop_waits_for_its_products():
    """Without `settled`, this chain refills a tile that a wgmma is still reading."""
    with project.emulated(90) as (device, gpu):
        assert_pass(project.cases_of(device, (32, 256, 4))[:1], device, gpu)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("architecture", "seeds"),
    [(90, range(10, 14)), (89, range(14, 17)), (86, [17]), (120, range(18, 21))],
)
def test_random_chains(architecture, seeds):
    with project.emulated(architecture) as (device, gpu):
        assert_pass([project.random_case(device, seed) for seed in seeds], device, gpu)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("architecture", "seeds"), [(90, range(3)), (89, range(3, 6))])
def test_random_chains_with_operands(architecture, seeds):
    with project.emulated(architecture) as (device, gpu):
        assert_pass([project.random_case_with_operands(device, x) for x in seeds], device, gpu)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("architecture", "seeds"), [(90, range(2)), (89, range(2, 4))])
def test_random_ensembles(architecture, seeds):
    with project.emulated(architecture) as (device, gpu):
        assert_pass([project.random_ensemble(device, x) for x in seeds], device, gpu)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("architecture", "sizes", "activation"),
    [(90, (37, 200, 200, 200, 300), "softplus"), (89, (376, 256, 256, 256, 17), "relu")],
)
def test_few_rows_in_fp32(architecture, sizes, activation):
    with project.emulated(architecture) as (device, gpu):
        cases = project.cases_of(device, sizes, "float32", activation, training=False)
        with mock.patch.object(project, "check", partial(project.check, rows=19)):
            assert_pass([each for each in cases if each.configuration == FEW_ROWS], device, gpu)


@pytest.mark.exhaustive
def test_backward_with_the_rows_outside_on_padded_layers():
    with project.emulated(90) as (device, gpu):
        sizes, options = (5, *[50] * 5, 3), {"bias": False, "input_gradient": False}
        cases = project.cases_of(device, sizes, "float32", "tanh", **options)
        assert_pass([x for x in cases if x.configuration.backward.rows_outside], device, gpu)


@cache
def divided(device):
    return coverage.divided(project.cases(device), device)


@pytest.mark.exhaustive
@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("part", ["covering", pytest.param("rest", marks=pytest.mark.newest_only)])
def test_every_case_of_the_check(part, share):
    with project.emulated(90) as (device, gpu):
        covering, rest = divided(device)
        assert_pass((rest if part == "rest" else covering)[share::SHARES], device, gpu)


def test_the_covering_cases_reach_all_that_the_check_does():
    def reached(cases):
        return set().union(*(coverage.reached_by(case, device) for case in cases))

    with project.emulated(90) as (device, _):
        cases = project.cases(device)
    covering, rest = divided(device)
    assert Counter(covering + rest) == Counter(cases)
    assert reached(covering) == reached(cases) and len(rest) > len(cases) / 3
    assert min(len(covering), len(rest)) >= SHARES


def test_a_fault_in_the_machine_code_fails_the_case():
    def every_wgmma(code):
        return [str(each) for each in code if each.name == "HGMMA"]

    with project.emulated(90) as (device, _):
        case = project.cases_of(device, (32, 64, 4), training=False)[0]
        with mock.patch.object(hazards, "overwritten_operands", every_wgmma):
            outcome = project.run_case(case, device)
    assert outcome.status == "failed" and "overwrites a wgmma's operand" in outcome.detail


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


def counted(architecture, call, rows):
    """The emulator's counters for each launch of one training step, by kernel."""
    with project.emulated(architecture) as (device, gpu):
        program = Program(call, candidates(call, device, few_rows=False)[0], device)
        program.load()
        sample = random_sample(call, rows, device.tensors)
        _, saved = program.forward(sample.x, sample.parameters)
        program.backward(sample.x, sample.parameters, saved, sample.dy)
    return {record.kernel: record.counters for record in gpu.records}


@pytest.mark.exhaustive
def test_a_training_step_moves_under_3_kb_for_each_further_row():
    """Without biases, since the counters would take their cached reads for memory traffic."""
    call = uniform_call((32, *[64] * 16, 4), torch.float16, bias=False, training=True)

    def moved(rows):
        counters = counted(90, call, rows).values()
        return 32 * sum(x["global_sectors_read"] + x["global_sectors_written"] for x in counters)

    assert 1000 < (moved(1024) - moved(512)) / 512 <= 3000


@pytest.mark.exhaustive
@pytest.mark.parametrize(("architecture", "width"), [(89, 64), (89, 256), (80, 64)])
def test_no_bank_conflicts_grow_with_depth(architecture, width):
    def conflicts(depth):
        call = uniform_call((32, *[width] * depth, 4), torch.float16, training=True)
        counters = counted(architecture, call, 128)
        return sum(each["bank_conflicts"] for each in counters.values())

    assert conflicts(8) == conflicts(12)
