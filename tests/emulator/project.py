"""All that the emulator knows about fusedmlp: a stand-in device, and the cases to run on it."""

import contextlib
import itertools
import random
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from fusedmlp.dispatch import backend
from fusedmlp.execution import activations
from fusedmlp.kernels.chain import (
    IDENTITY,
    MASK,
    PLUS,
    TIMES,
    TIMES_AGAIN,
    Activation,
    Affine,
    Call,
    Chain,
    Gain,
    Layer,
    Norm,
    Offset,
    Step,
    call_with_steps,
    uniform_call,
)
from fusedmlp.kernels.derivative_program import program_of
from fusedmlp.kernels.planning.devices import Device
from fusedmlp.kernels.planning.higher_order_buffers import obstacle
from fusedmlp.kernels.precompile import first_fault
from fusedmlp.shapes.shape import Shape
from fusedmlp.trust.checking import check
from fusedmlp.trust.programs import offered
from fusedmlp.trust.qualification import Case, Outcome, cases, every_configuration
from tests.emulator import driver
from tests.emulator.errors import Unsupported
from tests.kernels.blocks import BLOCKS, residual_call

__all__ = ["ACTIVATIONS", "cases", "cases_of", "describe", "emulated", "random_case", "run_case"]

ACTIVATIONS = activations.DEFAULTS | {"gelu_tanh": Activation("gelu_tanh"), "identity": IDENTITY}


class Emulated(Device):
    """To the project it is a GPU, so kernels are compiled, loaded and launched as on one."""

    @property
    def tensors(self) -> torch.device:
        return torch.device("cpu")


@contextlib.contextmanager
def emulated(architecture: int, **options: Any) -> Iterator[tuple[Device, driver.Gpu]]:
    """Within it, fused models run CPU tensors through their compiled kernels, or raise."""
    with driver.gpu(architecture, **options) as gpu:
        name = f"emulated sm_{architecture} {options}"  # verdicts are remembered by name
        device = Emulated(name, architecture, 2, gpu.target.shared_bytes, "gpu")
        with (
            backend.settings.changed(name="triton", strict=True, cpu=device),
            mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("error", "fusedmlp dropped")  # or the next one would stand in
            yield device, gpu


def run_case(case: Case, device: Device) -> Outcome:
    """The first-use check. "unknown" means that the emulator lacks an instruction."""
    try:
        program = program_of(case.call, case.configuration, device)
        program.load()
        if fault := first_fault(case.call, case.configuration, device):  # what ptxas adds
            return Outcome(case, "failed", fault)
        mismatch = check(program)
    except Exception as error:
        status = "unknown" if isinstance(error, Unsupported) else "failed"
        return Outcome(case, status, f"{type(error).__name__}: {error}")
    return Outcome(case, "failed", mismatch.message) if mismatch else Outcome(case, "passed")


def cases_of(
    device: Device,
    sizes: tuple[int, ...],
    dtype: str = "float16",
    activation: str = "relu",
    *,
    autocast: bool = False,
    training: bool = True,
    bias: bool = True,
    input_gradient: bool = True,
    order: int = 0,
) -> list[Case]:
    """Every configuration for one chain. `dtype` is a name in torch, or "tf32"."""
    call = uniform_call(
        sizes, torch.float32, activation=ACTIVATIONS[activation], bias=bias, training=training
    )
    call = replace(call, input_gradient=training and input_gradient, order=order)
    call = _computed_in(call, dtype, autocast)
    return [Case(call, configuration) for configuration in every_configuration(call, device)]


def _computed_in(call: Call, name: str, autocast: bool) -> Call:
    dtype = torch.float32 if name == "tf32" else getattr(torch, name)
    stored = torch.float32 if autocast else dtype
    given = dtype if call.training else stored  # training casts its input beforehand
    return replace(
        call, dtype=dtype, input_dtype=given, parameter_dtype=stored, tf32=name == "tf32"
    )


def random_case(device: Device, seed: int) -> Case:
    """A chain, the gradients that are asked of it, its dtypes, and one of its configurations."""
    draw = random.Random(seed)

    def size(most: int) -> int:
        usual = [each for each in (16, 32, 64, 128, 256) if each <= most]
        return draw.choice([draw.choice(usual), draw.randint(1, most), draw.randint(1, 20)])

    widest = draw.choice([32, 64, 64, 128, 256])
    inputs, outputs = (size(draw.choice([32, 64, 128, 800])) for _ in range(2))
    hidden = draw.choice(
        [[size(widest)] * draw.randint(1, 9), [size(widest) for _ in range(draw.randint(0, 3))]]
    )
    if draw.random() < 0.1:  # too wide for the chip
        inputs, hidden, outputs = size(64), [draw.randint(257, 600)], size(64)
    names = ["relu"] * 5 + sorted(ACTIVATIONS)
    after = [draw.choice(names)] * len(hidden) + [draw.choice(["identity"] * 40 + names)]
    biases = draw.choice([[True], [True], [False], [True, False]])
    layers = [
        Layer(*pair, bias=draw.choice(biases), steps=(ACTIVATIONS[name],) * (name != "identity"))
        for pair, name in zip(itertools.pairwise([inputs, *hidden, outputs]), after, strict=True)
    ]
    chain, asked = Chain(tuple(layers)), draw.choice([[True], [True], [True, False], [False]])
    wanted = tuple(draw.choice(asked) for _ in chain.parameters)
    call = Call(chain, *[torch.float32] * 3, False, draw.random() < 0.4, wanted)
    dtype = draw.choice(["float16", "float16", "bfloat16", "float32", "float32", "tf32"])
    call = _computed_in(call, dtype, autocast="16" in dtype and draw.random() < 0.3)
    if call.input_gradient and draw.random() < 0.4:
        higher = replace(call, order=draw.randint(1, 2))
        call = call if obstacle(higher) else higher
    if not call.order and draw.random() < 0.12:
        activation, head = (
            draw.choice(["relu", "relu", "silu", "gelu", "tanh"]),
            draw.choice([0, 3, 40]),
        )
        shape = draw.choice(list(BLOCKS)), max(size(widest), 8), draw.randint(1, 4)
        blocks = residual_call(
            *shape, call.dtype, activation=activation, head=head, training=call.training
        )
        call = _computed_in(blocks, dtype, autocast=call.parameter_dtype != call.dtype)
    configurations = every_configuration(call, device)
    last = offered(call, device, 1)[-1]
    return Case(
        call, draw.choices(configurations, [1 if x == last else 4 for x in configurations])[0]
    )


def random_case_with_operands(device: Device, seed: int) -> Case:
    """The same for layers that take tensors from outside the chain."""
    draw = random.Random(seed)

    def some_steps() -> tuple[Step, ...]:
        affine = draw.choice([Affine(eps=1e-3), Affine(False, False, 1e-5), Affine(shift=False)])
        kinds = [TIMES, MASK, PLUS, Gain(0.6), draw.choice([affine, affine, Norm("layer", 1e-5)])]
        steps = draw.sample(kinds, draw.randint(0, 3))
        if TIMES in steps and seed % 2:
            steps.append(TIMES_AGAIN)
        activation = [ACTIVATIONS[draw.choice(["relu", "tanh", "silu"])], Offset(-0.3)]
        at = draw.randint(0, len(steps))
        return (*steps[:at], *activation[: draw.randint(1, 2)], *steps[at:])

    repeated = [some_steps()] * draw.randint(3, 5)
    hidden = draw.choice([repeated, [some_steps() for _ in range(draw.randint(2, 3))]])
    width = draw.choice([draw.randint(8, 64), 64, draw.randint(65, 256)])
    width += 256 * (seed % 4 == 3)  # for the layerwise kernels
    call = call_with_steps(width, torch.float32, hidden).part(0, len(hidden) + draw.randint(0, 1))
    asked = draw.choice([[True], [True], [True, False], [False]])
    wanted = tuple(each and draw.choice(asked) for each in call.wanted)
    call = replace(call, wanted=wanted, input_gradient=draw.random() < 0.4)
    dtype = draw.choice(["float16", "bfloat16", "float32", "tf32"])
    call = _computed_in(call, dtype, autocast="16" in dtype and draw.random() < 0.5)
    return Case(call, draw.choice(every_configuration(call, device)))


def random_ensemble(device: Device, seed: int) -> Case:
    """One of those two kinds of chain, with members."""
    draw = random.Random(f"ensemble {seed}")
    while True:
        some = draw.choice([random_case, random_case, random_case_with_operands])
        call = replace(some(device, draw.getrandbits(30)).call, order=0)
        call = call.of_members(draw.randint(1, 4), transposed=draw.random() < 0.5)
        if all(slot.role != "mean" for slot in call.chain.parameters):
            return Case(call, draw.choice(every_configuration(call, device)))


def describe(outcome: Outcome) -> str:
    call = outcome.case.call
    layers = call.chain.layers
    words = [str(Shape(call.chain.sizes)), layers[0].activation.name]
    words += sorted({step.kind for layer in layers for step in layer.steps} - {"activation"})
    words += [f"{call.chain.members} members"] * bool(call.chain.members)
    words += ["transposed"] * layers[0].transposed
    words += ["no bias"] * (not any(layer.bias for layer in layers))
    words += ["tf32" if call.tf32 else str(call.dtype).removeprefix("torch.")]
    words += ["autocast"] * (call.parameter_dtype != call.dtype)
    mode = f"order {call.order}" if call.order else "training" if call.training else "inference"
    words += [mode, f"[{outcome.case.configuration}]"]
    return f"{outcome.status:8}{' '.join(words)} {outcome.detail}".rstrip()
