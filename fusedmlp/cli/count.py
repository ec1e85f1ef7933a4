"""`fusedmlp count`: where the parameters of a shape or a checkpoint are."""

from typing import Annotated

from fusedmlp.cli.counting_arguments import SHAPE_SETTINGS, BiasFlag, joined, typed_shape
from fusedmlp.cli.run_options import argument
from fusedmlp.reports.console import JsonFlag, print_json
from fusedmlp.reports.count_text import count_record, print_checkpoint, print_shape
from fusedmlp.shapes.tally import dense_chain, tally_shape

CONTEXT_SETTINGS = SHAPE_SETTINGS
_WORDS = (
    "Sizes such as 40-1024-1024-250 or 32-64x16-4; or a safetensors file, a saved state_dict, or "
    "a folder that holds one."
)


def count(
    words: Annotated[list[str] | None, argument("SHAPE|CHECKPOINT", _WORDS)] = None,
    bias: BiasFlag = True,
    as_json: JsonFlag = False,
) -> None:
    """Count the parameters of an MLP or a checkpoint, layer by layer."""
    text = joined(words, "fusedmlp count 40-1024-1024-250")
    if shape := typed_shape(text, bias):
        return (
            print_json(count_record(tally_shape(shape), shape)) if as_json else print_shape(shape)
        )
    from fusedmlp.counting.checkpoints import count_checkpoint  # a shape need not wait for it

    checkpoint = count_checkpoint(text)
    if not as_json:
        return print_checkpoint(text, checkpoint)
    record = count_record(checkpoint.count, dense_chain(checkpoint.count))
    print_json(record | {"buffers": checkpoint.buffers, "section": checkpoint.section})
