"""Qualifying a machine: every configuration on offer, against PyTorch."""

import itertools
import multiprocessing
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import dataclass, replace

import torch

from fusedmlp.execution.activations import DEFAULTS
from fusedmlp.kernels.chain import (
    ADD,
    MASK,
    PLUS,
    RELU,
    SKIP,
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
    call_with_steps,
    uniform_call,
)
from fusedmlp.kernels.planning.devices import Device
from fusedmlp.kernels.planning.tilings import Configuration
from fusedmlp.kernels.precompile import HANG_SECONDS, abandon, compilers, first_fault
from fusedmlp.trust import isolation
from fusedmlp.trust.checking import Mismatch, check
from fusedmlp.trust.programs import offered

# Between them they reach a loop over layers, ragged tiles and both chunked ends.
_SHAPES = ((27, *[64] * 6, 4), (70, 128, 128, 96, 3), (14, 224, 256, 130), (2, 333, 1))
# These add the tilings of odd widths and of a loop over the widest layers.
_SHAPES_WITH_OWN_TILINGS = ((5, *[52] * 6, 3), (9, *[256] * 5, 4))
# On sm_90, backward kernels for these have overwritten a tile that a product was still reading.
_SHAPES_THAT_RACED = ((32, 256, 4), (784, 32, 10), (2, 333, 2))
# The shapes above have ReLU, and each of these is followed by a sigmoid.
_ACTIVATIONS = (
    *(each for name, each in DEFAULTS.items() if name not in ("relu", "sigmoid", "sine")),
    Activation("gelu_tanh"),
    Activation("sine", 30.0),
)
# Widths with and without padding, and both norms.
_LAYER_NORM = Norm("layer", 1e-5, shift=True)
_BLOCKS = ((40, _LAYER_NORM), (128, Norm("rms", 1e-6)), (256, _LAYER_NORM), (64, _LAYER_NORM))
# Each hidden layer's steps: dropout, FiLM after BatchNorm, and a residual block without a stem.
_WITHOUT_STEM = (PLUS, Gain(0.7), SKIP), (Activation("tanh"), Offset(-0.7))
_OPERANDS = (
    (128, torch.float16, [(RELU, MASK)] * 4),
    (96, torch.float32, [(RELU, MASK)]),
    (40, torch.float32, [(Affine(eps=1e-5), TIMES, PLUS, Activation("silu"), MASK)] * 4),
    (24, torch.float16, [*_WITHOUT_STEM, (Affine(shift=False), ADD, TIMES, TIMES_AGAIN)]),
)
# Members, and whether weights are [inputs, outputs]: with a launch for each layer, and without.
_ENSEMBLES = (
    (3, True, 200, torch.float32, [(RELU,), (_LAYER_NORM, RELU)]),
    (2, False, 72, torch.float16, [(MASK, _LAYER_NORM, RELU)] * 4),
)
# Losses on derivatives: a PINN and a distance field.
_DERIVATIVES = (
    ((2, 20, 20, 20, 1), torch.float32, Activation("tanh"), 2),
    ((3, 64, 64, 64, 1), torch.float16, Activation("silu"), 1),
)
_ROWS_FOR_RACES = 50_021  # several tiles for every program of a large GPU


@dataclass(frozen=True)
class Case:
    call: Call
    configuration: Configuration


@dataclass(frozen=True)
class Outcome:
    case: Case
    status: str  # "passed", "failed", or "unused": split products that are too imprecise here
    detail: str = ""


def cases(device: Device, *, quick: bool = False) -> list[Case]:
    """A GPU gets every dtype in both modes. The interpreter is slow, and has no bf16."""
    on_gpu = device.kind == "gpu"
    kinds = [(torch.float16, False), (torch.float32, False)]
    if on_gpu and not quick:
        kinds += [(torch.bfloat16, False), (torch.float32, True)]
    found = []
    for sizes in _SHAPES[: 1 if quick else None]:
        for dtype, tf32 in kinds:
            for training in (False, True):
                call = uniform_call(sizes, dtype, training=training, tf32=tf32)
                # Training runs the forward kernel too, in the same tiling. The other tilings of
                # bf16 and TF32 are those of fp16 and fp32.
                every = not quick and (on_gpu or training) and (dtype, tf32) in kinds[:2]
                configurations = every_configuration(call, device)[: None if every else 1]
                found += [Case(call, configuration) for configuration in configurations]
    if quick:
        return found

    raced = [uniform_call(sizes, torch.float16, training=True) for sizes in _SHAPES_THAT_RACED]
    # And for this one, the registers that a product was still reading.
    silu = uniform_call(
        (32, 256, 4), torch.float16, activation=Activation("silu"), bias=False, training=True
    )
    for call in (*raced, replace(silu, input_gradient=False)):
        found += [Case(call, configuration) for configuration in every_configuration(call, device)]
    for sizes, training in itertools.product(_SHAPES_WITH_OWN_TILINGS, (False, True)):
        call, known = (
            uniform_call(sizes, torch.float16, training=training),
            {x.configuration for x in found},
        )
        found += [Case(call, x) for x in every_configuration(call, device) if x not in known]

    small = uniform_call((10, 32, 3), torch.float16, training=True)
    others = [replace(small, parameter_dtype=torch.float32)]  # autocast
    inference = uniform_call(small.chain.sizes, torch.float16)
    others.append(replace(inference, input_dtype=torch.float32, parameter_dtype=torch.float32))
    others.append(uniform_call(small.chain.sizes, torch.float32, training=True, tf32=True))
    others += [
        uniform_call(
            small.chain.sizes,
            dtype,
            activation=each,
            output_activation=Activation("sigmoid"),
            training=True,
        )
        for each in _ACTIVATIONS
        for dtype in (torch.float16, torch.float32)[: 1 + on_gpu]
    ]
    for dtype, _ in kinds[:2]:
        with_norms: dict[Configuration, Case] = {}  # each at the first width that has it
        for call in (_with_blocks(width, dtype, norm) for width, norm in _BLOCKS):
            for configuration in every_configuration(call, device):
                with_norms.setdefault(configuration, Case(call, configuration))
        found += with_norms.values()
    if on_gpu:
        others += [_with_blocks(width, torch.bfloat16, norm) for width, norm in _BLOCKS[:2]]
    others += [call_with_steps(*each) for each in _OPERANDS]
    others += [
        call_with_steps(width, dtype, steps).of_members(members, transposed=transposed)
        for members, transposed, width, dtype, steps in _ENSEMBLES
    ]
    staged = call_with_steps(96, torch.float32, [(RELU, MASK)]).of_members(2, transposed=True)
    others.append(replace(staged, input_gradient=False, wanted=(False,) * len(staged.wanted)))
    # Too wide for one kernel. The shapes above have these kernels in fp32.
    others.append(_with_blocks(272, torch.float16, _LAYER_NORM))
    # As a network that ends in a LayerNorm runs under autocast.
    ends_in_norm = _with_blocks(64, torch.float16, _LAYER_NORM).part(0, 7)
    others.append(replace(ends_in_norm, parameter_dtype=torch.float32, fp32_output=True))
    for sizes, dtype, activation, order in _DERIVATIVES:
        call = uniform_call(sizes, dtype, activation=activation, training=True)
        others.append(replace(call, order=order))
    # A distance field that takes a launch for each layer, without dropout and with it.
    softplus = Activation("softplus", 100.0, 20.0)
    others.append(
        replace(call_with_steps(96, torch.float32, [(softplus,), (softplus, MASK)]), order=1)
    )
    return found + [Case(call, offered(call, device, _ROWS_FOR_RACES)[0]) for call in others]


def _with_blocks(width: int, dtype: torch.dtype, norm: Norm) -> Call:
    """A stem, three pre-norm residual blocks and a head, in training."""
    inner = Layer(width, width, steps=(Activation("silu"),))
    stem = Layer(9, width, steps=(SKIP, norm))
    between = replace(stem, inputs=width, steps=(ADD, *stem.steps))
    last = replace(between, steps=(ADD, norm))
    chain = Chain((stem, inner, between, inner, between, inner, last, Layer(width, 3)))
    return Call(chain, dtype, dtype, dtype, False, True, (True,) * len(chain.parameters))


def every_configuration(call: Call, device: Device) -> list[Configuration]:
    """Some are offered only for many rows, and some only for few."""
    return list(dict.fromkeys(offered(call, device, _ROWS_FOR_RACES) + offered(call, device, 1)))


def qualify(todo: Sequence[Case], device: Device, repeats: int) -> Iterator[Outcome]:
    """Nothing that was remembered counts. Under the interpreter, each case is also compiled."""
    with closing(_faults(todo, device)) as faults, closing(_Runner(device, repeats)) as runner:
        for case, fault in zip(todo, faults, strict=True):
            yield Outcome(case, "failed", fault) if fault else runner.run(case)


def _faults(todo: Sequence[Case], device: Device) -> Generator[str | None, None, None]:
    """What compiling shows of each case. One whose compiler hangs or dies stops no other."""
    # A case has several kernels, and its worker may have to start first.
    patience = 2 * HANG_SECONDS if device.kind == "gpu" else None
    left, alone = deque(todo), False
    while left:
        with compilers() as pool:
            now = [left[0]] if alone else list(left)
            builds = [pool.submit(first_fault, x.call, x.configuration, device) for x in now]
            for build in builds:
                if not wait([build], patience).done:
                    abandon(pool)
                    alone = False
                    left.popleft()
                    yield f"it was not compiled within {patience} s"
                    break
                error = build.exception()
                alone = isinstance(error, BrokenProcessPool) and not alone
                if alone:  # any case in hand may have ended the pool
                    break
                left.popleft()
                yield f"{type(error).__name__}: {str(error)[-300:]}" if error else build.result()


class _Runner:
    """After a CUDA fault nothing works in that process, so later cases get a new one."""

    def __init__(self, device: Device, repeats: int) -> None:
        self._device, self._repeats = device, repeats
        self._apart = device.kind == "gpu"  # where a fault may also end the process
        self._worker: ProcessPoolExecutor | None = None

    def run(self, case: Case) -> Outcome:
        try:
            outcome, lost = (self._in_worker if self._apart else _run)(
                case, self._device, self._repeats
            )
        except BrokenProcessPool:
            outcome, lost = Outcome(case, "failed", "the process that ran it died"), True
        except TimeoutError:
            outcome, lost = Outcome(case, "failed", f"it hung for {HANG_SECONDS} s"), True
        if lost:
            self._apart = True
            self.close()
        return outcome

    def _in_worker(self, case: Case, device: Device, repeats: int) -> tuple[Outcome, bool]:
        if not self._worker:
            self._worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._worker.submit(_start).result()
        patience = HANG_SECONDS if device.kind == "gpu" else None
        return self._worker.submit(_run, case, device, repeats).result(patience)

    def close(self) -> None:
        if self._worker:
            abandon(self._worker)
        self._worker = None


def _start() -> None:
    """Makes a worker import this file, which on a cold disk could pass for a hang."""


def _run(case: Case, device: Device, repeats: int) -> tuple[Outcome, bool]:
    """With whether this process has lost the device."""
    from fusedmlp.kernels.derivative_program import program_of

    def load_and_check() -> Mismatch | None:
        program = program_of(case.call, case.configuration, device)
        program.load()
        if device.kind == "gpu":
            return check(program) or check(program, rows=_ROWS_FOR_RACES, repeats=repeats)
        return check(program, repeats=repeats)

    try:
        mismatch = isolation.isolated(device, load_and_check)
    except Exception as error:
        return Outcome(case, "failed", isolation.cause_of(error)), isolation.is_lost(device)
    if mismatch is None:
        return Outcome(case, "passed"), False
    unused = mismatch.slight and case.configuration.split_fp32
    return Outcome(case, "unused" if unused else "failed", mismatch.message), False
