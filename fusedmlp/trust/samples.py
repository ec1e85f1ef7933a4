"""Generated weights and inputs for a chain. The caller's random state is never touched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fusedmlp.kernels.chain import ADD, OPERANDS, RELU, Call, Layer, Operand

ByRole = dict[str, Tensor]
_LARGE_MEAN = 32.0  # in standard deviations. Half precision would round too much of a row away.
_FAR_OUT = (-8.0, 8.0, -128.0, 128.0, -4.0, 4.0, -16.0, 16.0)  # exp(128) overflows fp32
_LOUDEST = 10.0  # a unit with a larger value would drown the others


@dataclass(frozen=True)
class Sample:
    x: Tensor
    parameters: Sequence[Tensor]
    dy: Tensor
    operands: Sequence[int] = ()  # the parameters that have rows

    def of_rows(self, chosen: Tensor) -> "Sample":
        own = [p[chosen] if at in self.operands else p for at, p in enumerate(self.parameters)]
        return Sample(self.x[chosen], own, self.dy[chosen], self.operands)


def _fenced(tensor: Tensor) -> Tensor:
    """With NaN after its end, so that a kernel that reads too far is caught."""
    fence = tensor.new_full((256,), torch.nan)
    return torch.cat([tensor.flatten(), fence])[: tensor.numel()].view(tensor.shape)


def _of_members(layer: Layer, draw: Callable[[Layer], ByRole]) -> ByRole:
    one = replace(layer, members=0, transposed=False)
    other = replace(one, steps=tuple(x for x in one.steps if not isinstance(x, Operand)))
    members = [draw(one), *(draw(other) for _ in range(1, layer.members))]
    stacked = {role: torch.stack([each[role] for each in members]) for role in other.shapes}
    stacked["weight"] = stacked["weight"].mT if layer.transposed else stacked["weight"]
    return members[0] | stacked


def _sample(
    call: Call, device: torch.device, x: Tensor, dy: Tensor, draw: Callable[[Layer], ByRole]
) -> Sample:
    # Under autocast the values are rounded first, so that every path starts from the same ones.
    def placed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.to(call.dtype).to(device, dtype)

    drawn = [_of_members(x, draw) if x.members else draw(x) for x in call.chain.layers]
    parameters = [
        _fenced(
            placed(drawn[index][role], call.dtype if role in OPERANDS else call.parameter_dtype)
        )
        for index, role, _ in call.chain.parameters
    ]
    x, dy = placed(x, call.input_dtype), placed(dy, call.output_dtype)
    return Sample(x, parameters, dy, call.chain.operands)


def random_sample(call: Call, rows: int, device: torch.device, seed: int = 0) -> Sample:
    """He's scale: with PyTorch's default, a deep chain's output all but ignores its input."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    def draw(layer: Layer) -> ByRole:
        gain = layer.activation.definition.gain
        blocks = len(call.chain.skips) if ADD in layer.steps else 1  # or their sum would overflow
        weight = normal(layer.outputs, layer.inputs) * (gain / layer.inputs / blocks) ** 0.5
        drawn = {"weight": weight, "bias": 0.1 + 0.2 * normal(layer.outputs)}
        if layer.activation.name == "sine":  # or the chain is chaotic, and any result passes
            drawn = {role: each / max(1, abs(layer.activation.a)) for role, each in drawn.items()}
        # Values near 1 suit any other role, whether it multiplies or is added.
        for role, shape in layer.shapes.items():
            if role not in drawn:
                noise = 0.2 * normal(*((rows, *shape[1:]) if role in OPERANDS else shape))
                drawn[role] = noise if role == "mean" else (1 + noise).abs()
        if "mask" in drawn:
            drawn["mask"] = (drawn["mask"] > 0.75) / 0.9
        return drawn

    # The gradient has a mean, so that sums over rows do not cancel down to their rounding errors.
    # With many rows it is smaller, or those sums would overflow in fp16.
    x, dy = (
        normal(rows, call.chain.sizes[0]),
        (1 + normal(rows, call.chain.sizes[-1])) * min(0.5, 128 / rows),
    )
    return _sample(call, device, x, dy, draw)


def saturating_sample(call: Call, rows: int, device: torch.device) -> Sample:
    """Random, but every fourth unit lies far out on its activation's curve. Even ones do not."""
    sample = random_sample(call, rows, device)
    owns = call.chain.by_layer(sample.parameters)
    for index, (layer, own) in enumerate(zip(call.chain.layers, owns, strict=True)):
        activation = layer.activation
        if not activation.definition.curved or activation.name == "sine":  # it has no far end
            continue
        normed = layer.norm in layer.steps[: layer.steps.index(activation)]
        if (offsets := own.get("shift" if normed else "bias")) is not None:
            levels = torch.tensor(_FAR_OUT, dtype=torch.float32, device="cpu").roll(-index)
            values = activation.definition.function(levels, activation.a, activation.b)
            levels = levels.where(values.abs() <= _LOUDEST, -levels)
            offsets[..., 1::4] = levels.repeat(layer.outputs // 32 + 1)[: (layer.outputs + 2) // 4]
        elif normed and "scale" in own:
            own["scale"][..., 1::4] *= 4
        elif not index:  # in every layer, this would grow with depth
            (own["weight"].mT if layer.transposed else own["weight"])[..., 1::4, :] *= 8
    return sample


def sample_for_norms(call: Call, rows: int, device: torch.device) -> Sample:
    """Where a variance is easily got wrong: large means, and rows that hardly vary.

    Every eighth row of the input is 0, so a first layer with a norm sees a constant there.
    """
    sample = random_sample(call, rows, device, seed=1)
    for layer, own in zip(call.chain.layers, call.chain.by_layer(sample.parameters), strict=True):
        if layer.norm and layer.bias:
            own["bias"].fill_(_LARGE_MEAN if call.dtype == torch.float32 else _LARGE_MEAN / 8)
    sample.x[::8] = 0
    return sample


def is_exact_on_integers(layer: Layer) -> bool:
    """A Linear, perhaps with a ReLU, and no other step."""
    return layer.generic.steps in ((), (RELU,))


def integer_sample(call: Call, rows: int, device: torch.device, seed: int = 0) -> Sample:
    """Sparse small integers, on which a ReLU chain is exact in any order of summation."""
    generator = torch.Generator().manual_seed(seed)

    def between(least: int, most: int, *shape: int) -> Tensor:
        return torch.randint(least, most + 1, shape, generator=generator, device="cpu").float()

    def draw(layer: Layer) -> ByRole:
        weight = torch.zeros(layer.outputs, layer.inputs, dtype=torch.float32, device="cpu")
        count = max(weight.shape)
        # Every row and column is used. The first sign is fixed, or a narrow layer might be dead.
        for sign in (between(1, 1, count), between(0, 3, count).clamp(max=1) * -2 + 1):
            order = [torch.randperm(count, generator=generator, device="cpu") for _ in range(2)]
            at = (order[0] % layer.outputs, order[1] % layer.inputs)
            weight.index_put_(at, sign, accumulate=True)
        bias = between(-1, 1, layer.outputs)
        if layer.inputs == layer.outputs:
            # Every third unit copies another such, so that the input reaches the end at any depth.
            copies = torch.arange(0, count, 3, device="cpu")
            weight[copies], bias[copies] = 0, 0
            weight[copies, copies.roll(int(between(0, count, 1)))] = 1
        return {"weight": weight, "bias": bias}

    x, dy = between(-3, 3, rows, call.chain.sizes[0]), between(-2, 2, rows, call.chain.sizes[-1])
    return _sample(call, device, x, dy, draw)
