import json

import pytest
import torch

from fusedmlp.kernels import devices
from fusedmlp.kernels.chain import uniform_call
from fusedmlp.trust import qualification
from fusedmlp.trust.programs import offered
from tests.support import DEVICE, SMALL


def test_quick_check(cli):
    outcome = cli("check", "--quick", "--json")
    report = json.loads(outcome.out)
    assert (outcome.status, report["passed"]) == (0, True)
    assert report["environment"]["torch"] == torch.__version__
    assert ("No GPU" in outcome.err) == (DEVICE == "cpu")
    assert {(each["dtype"], each["mode"]) for each in report["results"]} == {
        (dtype, mode) for dtype in ("float16", "float32") for mode in ("inference", "training")
    }


def test_a_mismatch_fails(cli, monkeypatch):
    from fusedmlp.kernels.program import Program

    def wrong(self, *arguments, forward=Program.forward, **options):
        y, saved = forward(self, *arguments, **options)
        return y + 1, saved

    call = uniform_call(SMALL, torch.half)
    monkeypatch.setattr(Program, "forward", wrong)
    monkeypatch.setattr(
        qualification,
        "cases",
        lambda device, quick: [qualification.Case(call, offered(call, device, 1)[0])],
    )
    outcome = cli("check")
    assert outcome.status == 1
    assert (
        "the output is wrong on exact integer data" in outcome.out
        and "1 of 1 cases failed" in outcome.out
    )


@pytest.mark.parametrize("arguments", [("--device", "cuda:99"), ("--repeats", "0")])
def test_bad_input(arguments, cli):
    outcome = cli("check", *arguments)
    assert outcome.status == 2 and len(outcome.err.splitlines()) == 1


def test_every_tiling_of_an_equal_width_chain_is_checked():
    device = devices.INTERPRETER
    checked = {case.configuration for case in qualification.cases(device)}
    for width in (32, 64, 128, 256):
        for dtype in (torch.float16, torch.float32):
            call = uniform_call((64, *[width] * 4, 4), dtype, training=True)
            assert checked >= set(offered(call, device, 1))
