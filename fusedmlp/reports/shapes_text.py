"""What `fusedmlp shapes` prints."""

from typing import Any

from fusedmlp.reports.counting import aspect, say, shape_record, show_table
from fusedmlp.shapes.family import Family, universal_width
from fusedmlp.shapes.shape import Shape
from fusedmlp.shapes.tally import percent
from fusedmlp.wording import plural


def print_family(family: dict[str, Any]) -> None:
    shapes, budget = family["shapes"], family["budget"]
    inputs, *_, outputs = shapes[0]["sizes"]
    say(
        f"{plural(inputs, 'input')}, {plural(outputs, 'output')}, at most {budget:,} parameters", ""
    )
    show_table(
        ["shape", ">width", ">depth", ">aspect ratio", ">parameters", ">of budget", ""],
        [
            [
                *map(str, (Shape(one["sizes"]), one["width"], one["depth"])),
                aspect(one["aspect_ratio"]),
                f"{one['parameters']:,}",
                percent(one["parameters"], budget, 1),
                "" if one["universal"] else "*",
            ]
            for one in shapes
        ],
    )
    say("Depth counts hidden layers. The aspect ratio is width / depth.")
    if not all(one["universal"] for one in shapes):
        say(
            f"* Under a width of {universal_width(inputs, outputs)}, a ReLU network cannot "
            "approximate every function of these inputs and outputs, however deep it is. "
            "It may still fit yours."
        )
    say(*(f"Depth {one['depth']} is rejected: {one['reason']}." for one in family["rejected"]))


def family_record(family: Family) -> dict[str, Any]:
    return {
        "budget": family.budget,
        "shapes": [
            shape_record(shape)
            | {
                "width": shape.sizes[1],
                "depth": shape.depth,
                "aspect_ratio": shape.sizes[1] / shape.depth,
                "share": shape.parameters / family.budget,
                "universal": shape.sizes[1] >= universal_width(shape.sizes[0], shape.sizes[-1]),
            }
            for shape in family.shapes
        ],
        "rejected": [vars(rejected) for rejected in family.rejected],
    }
