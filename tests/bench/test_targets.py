import re
from dataclasses import replace

import pytest

from bench import targets
from bench.journal import ROOT, STARTED
from bench.stages import STAGES
from bench.targets import GPU_TARGETS, HOST_TARGETS, Outcome, judge


def target(subject, goal):
    (found,) = [t for t in GPU_TARGETS if subject in t.subject and goal in t.goal]
    return found


def timed(case, **medians):
    return [case.result(name.replace("_", "-"), median_us=us) for name, us in medians.items()]


@pytest.mark.parametrize("wanted", [*GPU_TARGETS, *HOST_TARGETS], ids=lambda t: t.goal)
def test_a_target_is_not_measured_without_records_and_some_stage_measures_it(wanted):
    assert judge(wanted, []) == Outcome("not measured", None)
    measured = {case for stage in STAGES.values() for heat in stage.heats for case in heat}
    assert set(wanted.cases) <= measured


def test_the_best_compile_is_the_faster_one_and_needs_both():
    against_compile = target("16-4, 2^20 rows, inference", "torch.compile")
    results = timed(targets.DEEP_INFERENCE, fused=100, compile=400, compile_autotune=250)
    assert judge(against_compile, results) == Outcome("2.50×", False)
    assert judge(against_compile, results[:2]) == Outcome("not measured", None)


def test_the_worst_case_decides_and_a_part_cannot_meet_a_target():
    small = target("1 to 256 rows", "5× eager")
    results = [
        result
        for case, eager in zip(targets.SMALL_BATCHES, (90, 70, 50), strict=True)
        for result in timed(case, fused=10, eager=eager)
    ]
    assert judge(small, results) == Outcome("5.00× (worst of 3)", True)
    assert judge(small, results[:4]) == Outcome("7.00× (worst of the 2 measured, out of 3)", None)
    results[0] = replace(results[0], median_us=None, error="wrong output")
    assert judge(small, results) == Outcome("32-64×16-4: wrong output", False)


@pytest.mark.parametrize(("device_us", "met"), [(29.0, True), (31.0, False)])
def test_a_time_target_reads_device_time_in_graph_replay(device_us, met):
    result = targets.PAPER_INFERENCE.result("fused-graph", median_us=60, device_us=device_us)
    assert judge(target("2^17 rows, inference", "µs"), [result]) == Outcome(f"{device_us} µs", met)


def test_the_docs_list_every_target():
    page = (ROOT / "docs/reference/performance.md").read_text(encoding="utf-8")
    unlinked = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", page)
    assert [t for t in GPU_TARGETS if f"| {t.subject} | {t.goal} |" not in unlinked] == []


def test_a_case_that_was_cut_short_is_not_a_missed_target():
    results = [targets.PAPER_INFERENCE.result("fused-graph", error=STARTED)]
    assert judge(target("2^17 rows, inference", "µs"), results) == Outcome("not measured", None)
