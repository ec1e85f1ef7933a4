"""The check that comes before timing: is a variant about as close to float64 as eager is?"""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from fusedmlp.compat import uses_tf32
from fusedmlp.latency.workload import Step, Workload

_SAMPLED_ROWS = 256
_SAMPLED_VALUES = 2**22  # of one layer in float64, so a very wide network gets fewer rows
# Rounding moves an activation by about this share of its size. float32's allows for split products.
_ROUNDING = {"float32": 1e-5, "tf32": 2.0**-10, "float16": 2.0**-10, "bfloat16": 2.0**-7}
# Wide enough for a single output, whose error can be several times the typical one.
_OUTPUT_SLACK = 8
_GRADIENT_SLACK = 3
# Of 441 correct steps that rounded differently from eager, one needed more than 1.
_KINK_SLACK = 2


class Reference:
    """What `model` gives on a sample of the first input buffer's rows, and how close is close.

    A sample keeps the check cheap, and possible where eager has no memory for the whole batch.
    """

    def __init__(self, workload: Workload, model: nn.Sequential) -> None:
        case, x = workload.case, workload.inputs[0]
        self._workload, self._model = workload, model
        self._exact = copy.deepcopy(model).double()
        tf32 = case.dtype == "float32" and uses_tf32(workload.device)
        self._rounding = _ROUNDING["tf32" if tf32 else case.dtype]
        self._sampled = min(_SAMPLED_ROWS, max(8, _SAMPLED_VALUES // max(case.shape.sizes)))
        count = min(case.rows, self._sampled)
        self._rows = torch.arange(count, device=x.device) * (case.rows - 1) // max(count - 1, 1)
        self._x = x[self._rows]
        with torch.no_grad():
            self._output = self._exact(self._x.double())
            self._output_limit = self._limit_for_outputs()

    def disagreement(self, step: Step, *, gradients: bool = True) -> str | None:
        """How the step for the first input buffer is wrong, if it is."""
        case = self._workload.case
        if case.members or (case.dropout and case.training):
            return self._disagreement_with_eager(step)
        with self._only_sampled_rows_send_gradients():
            given = step()
        output, *found = given if isinstance(given, tuple) else (given,)
        expected = (self._workload.case.rows, self._output.shape[1])
        if output.shape != expected:
            return f"wrong output: its shape is {list(output.shape)}, not {list(expected)}"
        # Both ends are NaN or infinite if any element is, and finding them takes no memory.
        if not all(math.isfinite(end) for end in torch.aminmax(output)):
            return "wrong output: not finite"
        error = _distance([output[self._rows]], [self._output])
        if not error <= self._output_limit:
            return f"wrong output: off by {error:.2g} where eager allows {self._output_limit:.2g}"
        return self._gradient_disagreement(found) if found and gradients else None

    def _disagreement_with_eager(self, step: Step) -> str | None:
        """A whole step from one seed decides, where a sample of rows has other masks or axes."""
        device, results = self._workload.device, []
        seed = (
            torch.cuda.manual_seed if device.type == "cuda" else torch.default_generator.manual_seed
        )
        for each in (step, self._workload.steps(self._model, self._model.parameters())[0]):
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                seed(0)
                results.append(given if isinstance(given := each(), tuple) else (given,))
        found, eager = results
        for name, part in (("output", slice(1)), ("gradients", slice(1, None)))[: len(eager)]:
            error = _distance(found[part], eager[part])
            limit = math.sqrt(self._rounding) * _size([each.double() for each in eager[part]])
            if not error <= limit:
                return f"wrong {name}: off by {error:.2g} from eager, where {limit:.2g} is allowed"
        return None

    def _limit_for_outputs(self) -> float:
        # Rows of its own, since a batch of one row says little about eager's typical error.
        generator = torch.Generator(self._x.device).manual_seed(1)
        x = self._x.new_empty(self._sampled, self._x.shape[1]).normal_(generator=generator)
        exact = self._exact(x.double())
        with self._workload.autocast():
            eager = self._model(x)
        return _OUTPUT_SLACK * _distance([eager], [exact]) + self._rounding * _size([exact])

    def _gradient_disagreement(self, found: Sequence[Tensor]) -> str | None:
        exact = self._gradients(self._exact)
        # A ReLU whose input is within rounding of zero may open or close, and either is right.
        kinks = _distance(*(self._gradients(self._shifted(side)) for side in (-1, 1)))
        eager = _distance(self._gradients(self._model), exact)
        limit = max(_GRADIENT_SLACK * eager, _KINK_SLACK * kinks)
        limit += _OUTPUT_SLACK * self._rounding * _size(exact)
        error = _distance(found, exact)
        if error <= limit:
            return None
        return f"wrong gradients: off by {error:.2g} where eager allows {limit:.2g}"

    def _gradients(self, model: nn.Module) -> Sequence[Tensor]:
        parameters, incoming = list(model.parameters()), self._workload.output_gradient
        assert incoming is not None
        x = self._x.to(parameters[0].dtype)  # autocast leaves float64 alone
        return list(self._workload.step(model, parameters, x, incoming[self._rows])())[1:]

    def _shifted(self, side: int) -> nn.Sequential:
        """The float64 model with each ReLU opening a rounding error away from zero."""

        def opened(depth: int, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            shift = side * self._rounding * math.sqrt(1.5 + depth) * _size(inputs)
            return nn.functional.threshold(inputs[0], shift, 0)

        model = copy.deepcopy(self._exact)
        for depth, relu in enumerate(each for each in model.modules() if isinstance(each, nn.ReLU)):
            relu.register_forward_hook(partial(opened, depth))
        return model

    @contextmanager
    def _only_sampled_rows_send_gradients(self) -> Iterator[None]:
        incoming = self._workload.output_gradient
        if incoming is None:
            yield
            return
        whole = incoming.clone()
        incoming.zero_()[self._rows] = whole[self._rows]  # in place: graphs hold its address
        try:
            yield
        finally:
            incoming.copy_(whole)


def _size(tensors: Sequence[Tensor]) -> float:
    """The root mean square of all the elements."""
    squares = torch.stack([tensor.detach().square().sum() for tensor in tensors]).sum()
    return math.sqrt(float(squares) / sum(tensor.numel() for tensor in tensors))


def _distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    return _size([a.double() - b.double() for a, b in zip(first, second, strict=True)])
