"""Fixtures for tests in which the kernels run."""

import threading

import numpy
import pytest
import torch

import fusedmlp


@pytest.fixture(autouse=True)
def _unaudited(request, monkeypatch):
    """A test of split products must get them, also on sparse weights and where they are wrong."""
    if not request.node.get_closest_marker("audited"):
        monkeypatch.setattr("fusedmlp.trust.auditing.is_due", lambda call: False)


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels launched, apart from checks and tables. Outputs start as NaN."""
    pytest.importorskip("triton")
    from fusedmlp.kernels.launch import Launch
    from fusedmlp.kernels.layerwise_program import LayerwiseDerivatives, LayerwiseProgram
    from fusedmlp.kernels.program import Program
    from fusedmlp.trust.checking import PoisonedOutputs

    names, launch = [], Launch.__call__

    def counted(self, *arguments):
        checking = threading.current_thread().name.startswith("fusedmlp")
        if not checking and self.kernel.__name__ != "table_kernel":
            names.append(self.kernel.__name__.removesuffix("_kernel"))
        launch(self, *arguments)

    def poisoned(method):
        def call(*arguments, **options):
            with PoisonedOutputs():
                return method(*arguments, **options)

        return call

    monkeypatch.setattr(Launch, "__call__", counted)
    for kind in (Program, LayerwiseProgram, LayerwiseDerivatives):
        for name in {"infer", "forward", "backward", "gradient", "tangent", "finish"} & {
            *vars(kind)
        }:
            monkeypatch.setattr(kind, name, poisoned(getattr(kind, name)))
    return names


@pytest.fixture
def kernels(launches):
    """`launches`, with the kernels used wherever they are legal."""
    with fusedmlp.backend("triton"):
        yield launches


@pytest.fixture
def strict(launches):
    """`launches`, where any other path is an error."""
    with fusedmlp.backend("triton", strict=True):
        yield launches


@pytest.fixture
def untrusted(monkeypatch, tmp_path):
    """As in a new process with an empty cache. It is the `Programs` of each device so far."""
    from fusedmlp import functional
    from fusedmlp.dispatch import ops

    def forget():
        ops.remembered.clear()
        functional._site.cache_clear()

    known = {}  # the other tests get theirs back afterwards
    monkeypatch.setenv("FUSEDMLP_CACHE_DIR", str(tmp_path / "verdicts"))
    monkeypatch.setattr("fusedmlp.trust.programs.by_device", known)
    forget()
    yield known
    forget()


@pytest.fixture
def unchecked(monkeypatch, untrusted):
    """The test is the comparison, so the interpreter need not make it twice more beforehand."""
    if not torch.cuda.is_available():
        monkeypatch.setattr("fusedmlp.trust.admission.check", lambda program: None)


@pytest.fixture
def tf32():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = "none"


@pytest.fixture
def bfloat16(monkeypatch):
    """Teach the interpreter bf16, which it holds as raw bits and multiplies as integers."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle(
            (handle.data.astype(numpy.uint32) << 16).view(numpy.float32), tl.float32
        )

    def rounding_cast(self, source, target):
        if target.scalar != tl.bfloat16:
            return cast(self, widened(source), target)
        rounded = torch.from_numpy(widened(source).data.astype(numpy.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def widening_dot(self, a, b, *rest):
        return dot(self, widened(a), widened(b), *rest)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounding_cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", widening_dot)
