"""What fusedmlp/compat.py assumes of private names. CI runs it on the oldest and newest torch."""

import re

import pytest
import torch

from fusedmlp import compat
from tests.support import ROOT


def test_private_names_stay_in_the_compat_files():
    private = re.compile(
        r"\b(?:torch|triton|nn|F|tl)(?:\.\w+)*\._[a-zA-Z]|\._(?:modules|parameters|\w+_hooks)\b"
    )
    files = {
        path.resolve()
        for folder in ("fusedmlp", "kernels", "bench")
        for path in (ROOT / folder).rglob("*.py")
    }
    using = {path.name for path in files if private.search(path.read_text().replace("self._", ""))}
    assert using == {"compat.py", "compat_frames.py", "compat_statements.py"}


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.double(),
        lambda t: t.t(),
        lambda t: t[:3],
        lambda t: t.to("meta"),
        lambda t: t.clone().requires_grad_(),
        lambda t: t.to_sparse(),
        lambda t: torch.nn.Parameter(t, requires_grad=False),
        lambda t: None,
    ],
)
def test_the_guard_sees_each_change(change):
    x, weight = torch.ones(2, 4), torch.ones(4, 4)
    guard = compat.tensor_guard([x], [weight])
    assert guard(x, weight) and guard(torch.ones(4, 9).t(), weight.clone())
    assert not guard(x, change(weight))
    assert (
        not guard(torch.ones(2, 5), weight)
        and not guard(x[0], weight)
        and not guard(x.half(), weight)
    )


def test_only_dense_bytes_are_plain():
    x, seen = torch.ones(2, 2), []
    assert compat.is_plain(x) and compat.is_plain(torch.nn.Parameter(x))
    torch.func.vmap(lambda row: seen.append(compat.is_plain(row)) or row)(x)
    others = [x.to_sparse(), x.cfloat().conj().imag, torch.nested.as_nested_tensor([x]), 1.0]
    assert seen + [compat.is_plain(each) for each in others] == [False] * 5


def test_the_precision_is_the_public_one(tf32):
    assert compat.matmul_precision() == torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_a_lack_of_memory_is_told_from_other_errors():
    for size, expected in ((2**58, True), (-1, False)):
        with pytest.raises(RuntimeError) as raised:
            torch.empty(size)
        assert compat.is_out_of_memory(raised.value) is expected
    assert not compat.is_out_of_memory(KeyError("out of memory"))
    for code, expected in ((2, True), (700, False)):
        (error := torch.AcceleratorError("CUDA error")).error_code = code
        assert compat.is_out_of_memory(error) is expected
