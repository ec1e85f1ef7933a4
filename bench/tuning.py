"""What the benchmarks need of dispatch."""

from contextlib import AbstractContextManager

from torch import Tensor, nn

from fusedmlp import compat
from fusedmlp.dispatch import cutting, planning
from fusedmlp.dispatch.backend import settings, standing_in
from fusedmlp.dispatch.plans import programs_for
from fusedmlp.errors import Refusal
from fusedmlp.kernels.planning import devices
from fusedmlp.kernels.planning.tilings import Configuration
from fusedmlp.nn import chains
from fusedmlp.trust.programs import offered


def configurations(model: nn.Module, x: Tensor) -> list[Configuration]:
    """Those on offer for the first kernel of a Sequential that starts with a chain."""
    steps = chains.find_steps(compat.children(model))
    programs = programs_for(x.device, settings.now)
    if isinstance(programs, Refusal) or not steps or not isinstance(steps[0], chains.Run):
        return []
    facts = planning.facts_of_call(x, steps[0].parameters())
    if isinstance(call := planning.describe(steps[0].chain(), facts), Refusal):
        return []
    for piece in cutting.cut(call, autocast=bool(facts.autocast), for_speed=True):
        if not isinstance(piece.call, Refusal):
            return offered(piece.call, programs.device, x.shape[:-1].numel())
    return []


def pinned(configuration: Configuration) -> AbstractContextManager[None]:
    """Use this configuration and no other. It is still checked at first use."""
    return settings.changed(pinned=configuration)


def launch_left_out() -> AbstractContextManager[None]:
    """CPU tensors take the whole host path of an H100, and outputs are left unwritten."""
    return standing_in(devices.absent(90))
