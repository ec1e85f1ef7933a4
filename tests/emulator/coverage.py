"""A part of the check's cases that reaches all that they reach. It is for the oldest Triton."""

from fusedmlp.kernels.derivative_program import program_of
from fusedmlp.kernels.planning.devices import Device
from fusedmlp.trust import qualification
from fusedmlp.trust.qualification import Case


def reached_by(case: Case, device: Device) -> set[object]:
    """Each kernel in each dtype, each tiling, each step, and each shape that has had a race."""
    call, configuration = case.call, case.configuration
    kernels = {each.kernel.__name__ for each in program_of(call, configuration, device).launches}
    found: set[object] = {(kernel, call.dtype, call.tf32) for kernel in kernels}
    loops = "table_kernel" in kernels  # over layers
    found |= {
        ("forward", configuration.forward, configuration.split_fp32, call.order),
        ("backward", configuration.backward, configuration.split_fp32, loops),
        ("casts", call.input_dtype, call.parameter_dtype, call.dtype, call.output_dtype),
    }
    found |= {step for layer in call.chain.layers for step in layer.steps}
    if call.chain.sizes in qualification._SHAPES_THAT_RACED:
        found.add((call, configuration.backward))
    return found


def divided(cases: list[Case], device: Device) -> tuple[list[Case], list[Case]]:
    """Few that reach everything, and the others."""
    new, chosen = {case: reached_by(case, device) for case in cases}, set()
    while any(new.values()):
        chosen.add(best := max(new, key=lambda case: len(new[case])))
        new = {case: reached - new[best] for case, reached in new.items()}
    return [x for x in cases if x in chosen], [x for x in cases if x not in chosen]
