"""Starting a smaller network from a trained one: keep the units that matter, and solve the rest.

Each layer of the smaller network is the least-squares map from what its previous layer really
computes to what the original has at that point, so errors do not pile up with depth.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fusedmlp.deployment.scaling import Weights
from fusedmlp.selection.shrinking.folding import named
from fusedmlp.selection.shrinking.plans import Plan

# Of the units' mean variance. It keeps weights small where units nearly repeat one another.
_RIDGE = 1e-4
# The values in one matrix: this many for each parameter, or else the least. Memory follows them.
_VALUES_EACH, _LEAST_VALUES = 8, 2**24


@torch.no_grad()
def refit(original: nn.Sequential, x: Tensor, plans: Sequence[Plan]) -> list[Weights]:
    """Weights for each plan, from a plain Sequential and rows `x` of its inputs."""
    linears, activation = [one for one in original if isinstance(one, nn.Linear)], original[1]
    room = max(_VALUES_EACH * sum(one.numel() for one in original.parameters()), _LEAST_VALUES)
    x = x[: room // max(linear.out_features for linear in linears)]
    sums = [x, linears[0](x)]  # what each layer computes before its activation
    for linear in linears[1:]:
        sums.append(linear(activation(sums[-1])))

    wanted: dict[tuple[int, int], int] = {}  # the most units that a layer keeps for a next one
    for plan in plans:
        for link, width in zip(_links(plan, len(linears)), plan.shape.sizes[1:], strict=False):
            if width < sums[link[0]].shape[1]:
                wanted[link] = max(wanted.get(link, 0), width)
    ranks = {
        (a, b): rank_units(activation(sums[a]), sums[b], count, math.isqrt(room))
        for (a, b), count in wanted.items()
    }

    def start(plan: Plan) -> Weights:
        links = _links(plan, len(linears))
        kept = {layer: torch.arange(sums[layer].shape[1]) for layer in range(len(sums))}
        for link, width in zip(links, plan.shape.sizes[1:], strict=False):
            if width < len(kept[link[0]]):
                kept[link[0]] = ranks[link][:width].sort().values
        layers = [(linears[0].weight[kept[1]], linears[0].bias[kept[1]])]
        hidden = x
        for source, layer in links:
            hidden = activation(nn.functional.linear(hidden, *layers[-1]))
            prior = hidden.new_zeros(len(kept[layer]), hidden.shape[1])
            if layer == source + 1:
                prior = linears[source].weight[kept[layer]][:, kept[source]]
            layers.append(least_squares(hidden, sums[layer][:, kept[layer]], prior))
        return named(layers)

    return [start(plan) for plan in plans]


def _links(plan: Plan, last: int) -> list[tuple[int, int]]:
    """Each hidden layer that stays, and the layer that will read it."""
    return list(itertools.pairwise((*plan.layers, last)))


def rank_units(units: Tensor, targets: Tensor, count: int, most: int) -> Tensor:
    """Greedy forward selection: each next unit explains most of what is left of the targets.

    So a unit that repeats a chosen one comes last, however large its weights are. Only the
    `most` that vary most compete, and those that are not chosen follow by how much they vary.
    """
    by_spread = units.std(dim=0, correction=0).argsort(descending=True, stable=True)
    rivals = by_spread[:most].sort().values
    count = min(count, most, len(units))  # as many units as rows leave nothing to explain
    units = _centred(units[:, rivals])
    covariance, unexplained = units.T @ units, units.T @ _centred(targets)
    ridge = _ridge(units)
    variance = covariance.diagonal().clone()  # of each unit, apart from the chosen ones
    factor = covariance.new_zeros(count, len(covariance))  # rows of a pivoted Cholesky factor
    chosen: list[int] = []
    for step in range(count):
        gains = torch.linalg.vector_norm(unexplained, dim=1).square() / (variance + ridge)
        gains[chosen] = -1
        chosen.append(unit := int(gains.argmax()))
        pivot = (variance[unit] + ridge).sqrt()
        factor[step] = (covariance[unit] - factor[:step, unit] @ factor[:step]) / pivot
        unexplained.addr_(factor[step], unexplained[unit] / pivot, alpha=-1)
        variance = (variance - factor[step].square()).clamp_min(0)
    return torch.cat([rivals[chosen], by_spread[~torch.isin(by_spread, rivals[chosen])]])


def least_squares(units: Tensor, targets: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
    """A weight and a bias. Where the rows do not decide a weight, it stays at `prior`."""
    centred, missing = _centred(units), _centred(targets - units @ prior.T)
    ridge, wide = _ridge(centred), centred.shape[1] > len(centred)
    # Over the units or over the rows, whichever are fewer: the solution is the same.
    square = centred @ centred.T if wide else centred.T @ centred
    square.diagonal().add_(ridge)
    solved = torch.linalg.solve(square, missing if wide else centred.T @ missing)
    weight = prior + (centred.T @ solved if wide else solved).T.to(prior.dtype)
    return weight, targets.mean(dim=0) - weight @ units.mean(dim=0)


def _centred(values: Tensor) -> Tensor:
    values = values.double()
    return values - values.mean(dim=0)


def _ridge(centred: Tensor) -> float:
    return _RIDGE * float(centred.norm()) ** 2 / centred.shape[1] or 1.0  # every unit may be dead
