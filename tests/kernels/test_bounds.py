"""No kernel touches memory outside its tensors. On a GPU, compute-sanitizer shows this."""

import numpy
import pytest
import torch

from fusedmlp.kernels.chain import Activation, uniform_call
from fusedmlp.kernels.planning import devices
from fusedmlp.trust.programs import offered
from fusedmlp.trust.samples import random_sample
from tests.support import DEVICE

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="watches the interpreter")


class Watch(torch.overrides.TorchFunctionMode):
    """A kernel may use the tensors whose address was asked for."""

    def __init__(self):
        super().__init__()
        self.tensors, self.accesses = {}, 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if function is torch.Tensor.data_ptr and result not in self.tensors:
            self.tensors[result] = arguments[0]
        return result

    def guarded(self, access, place_of_mask):
        def call(builder, pointers, *rest):
            used = pointers.data[
                numpy.broadcast_to(rest[place_of_mask].data, pointers.data.shape) != 0
            ]
            if used.size:
                self.accesses += 1
                low, high = int(used.min()), int(used.max())
                assert any(
                    at <= low and high < at + each.nbytes for at, each in self.tensors.items()
                )
            return access(builder, pointers, *rest)

        return call


@pytest.mark.parametrize(
    ("sizes", "dtype", "training"),
    [
        *[((16, width, 16), torch.float32, False) for width in (48, 112, 176, 208, 224, 240)],
        ((80, 48, 112, 208, 144), torch.float16, True),
        ((48, 17, 17, 17, 17, 17, 17, 80, 1), torch.float32, True),
        ((3, 272, 48), torch.float16, True),
        ((3, 260, 17, 130), torch.float32, True),
    ],
    ids=str,
)
def test_every_access_is_inside_one_tensor(sizes, dtype, training, monkeypatch):
    builder = pytest.importorskip("triton.runtime.interpreter").InterpreterBuilder
    from fusedmlp.kernels.derivative_program import program_of

    call = uniform_call(sizes, dtype, output_activation=Activation("tanh"), training=training)
    sample, watch = random_sample(call, 3, torch.device("cpu")), Watch()
    monkeypatch.setattr(builder, "create_masked_load", watch.guarded(builder.create_masked_load, 0))
    monkeypatch.setattr(
        builder, "create_masked_store", watch.guarded(builder.create_masked_store, 1)
    )
    first, *_, last = offered(call, devices.INTERPRETER, 3)
    for configuration in (first, last):
        program = program_of(call, configuration, devices.INTERPRETER)
        program.load()
        watch.tensors.clear()
        with watch:
            _, saved = program.forward(sample.x, sample.parameters, remember=False)
            if training:
                program.backward(sample.x, sample.parameters, saved, sample.dy, remember=False)
    assert watch.accesses > 10
