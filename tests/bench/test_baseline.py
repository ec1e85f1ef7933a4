"""What counts as worse. tests/kernels/test_machine_code.py holds the kernels to it."""

import pytest

from bench.baseline import regressions

KERNEL = {
    "instructions_per_row_layer": 10.0,
    "weight_bytes_per_row": None,
    "loop_spills": 0,
    "serialised": False,
    "resident_warps": 16,
    "weights": "ahead",
}


@pytest.mark.parametrize(
    ("field", "fine", "worse"),
    [
        ("instructions_per_row_layer", 10.9, 11.1),
        ("instructions_per_row_layer", 1.0, None),
        ("loop_spills", 0, 1),
        ("serialised", False, True),
        ("resident_warps", 32, 12),
        ("weights", "resident", "when needed"),
    ],
)
def test_a_count_may_get_better_but_not_a_tenth_worse(field, fine, worse):
    assert not list(regressions({"k": KERNEL}, {"k": {**KERNEL, field: fine}}))
    assert list(regressions({"k": KERNEL}, {"k": {**KERNEL, field: worse}})) == [
        f"k: {field} was {KERNEL[field]} and is {worse}"
    ]


def test_a_kernel_cannot_drop_out_of_the_comparison():
    assert list(regressions({"old": KERNEL}, {"new": KERNEL})) == [
        "new: it has no record",
        "old: it is no longer built",
    ]
