from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fusedmlp.latency import ceilings
from fusedmlp.latency.cases import Case
from fusedmlp.latency.ceilings import least_bytes, least_flops, measure_ceiling, with_shares
from fusedmlp.latency.records import FIRST_ORDER_MODES, Ceiling
from fusedmlp.latency.variants import eager
from fusedmlp.latency.workload import build_workload
from fusedmlp.shapes.shape import Shape
from fusedmlp.timing import summarise

CPU = torch.device("cpu")
CASE = Case(Shape([8, 20, 12, 4]), 50)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("mode", FIRST_ORDER_MODES)
def test_the_least_work_is_what_pytorch_counts_and_the_tensors_hold(mode, autocast):
    case = replace(CASE, mode=mode, dtype="bfloat16", autocast=autocast)
    workload = build_workload(case, CPU)
    with FlopCounterMode(display=False) as counter:
        made = eager(workload).steps[0]()
    tensors = [workload.inputs[0], *workload.model.parameters()]
    tensors += [*made, workload.output_gradient] if case.training else [made]
    assert least_flops(case) == counter.get_total_flops()
    assert least_bytes(case) == sum(tensor.nbytes for tensor in tensors)


def test_a_copy_counts_its_bytes_twice_and_a_product_two_operations_a_term(monkeypatch, device):
    def a_tenth_of_a_second(calls, device, seconds):
        calls[0]()
        return [summarise([0.1])]

    monkeypatch.setattr(ceilings, "time_calls", a_tenth_of_a_second)
    monkeypatch.setitem(ceilings._COPY_BYTES, device.type, 2**21)
    found = measure_ceiling("float32", device)
    assert found.flops_per_second == pytest.approx(10 * 2 * 256**3)
    assert found.bytes_per_second == pytest.approx(10 * 2 * 2**21)


def test_shares_use_device_time_and_the_ceiling_of_the_same_dtype():
    result = CASE.result("fused", median_us=4e6, device_us=2e6)
    rates = {"flops_per_second": least_flops(CASE), "bytes_per_second": 5 * least_bytes(CASE)}
    found = with_shares(result, [Ceiling(dtype="float32", **rates)])
    assert (found.matrix_share, found.copy_share) == (0.5, 0.1)
    assert with_shares(result, [Ceiling(dtype="float16", **rates)]) == result
