"""What all commands share in how they print."""

import json
import re
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from rich.console import Console

JsonFlag = Annotated[
    bool, typer.Option("--json", help="Print one JSON object and nothing else on standard output.")
]

# Control characters, line separators, and the marks that reverse the direction of text.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def visible(line: str) -> str:
    """One line that cannot move the cursor or change colours: an escape becomes `\\x1b`."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), line)


def console(*, stderr: bool = False) -> "Console":
    """A console that prints a string as text, never as markup or terminal codes."""
    from rich.console import Console  # slow to import, and the counting commands do without

    class Plain(Console):
        def render_str(self, text: str, **options: Any) -> Any:
            return super().render_str("\n".join(map(visible, text.split("\n"))), **options)

    return Plain(stderr=stderr, markup=False, emoji=False, highlight=False)


def warn(line: str) -> None:
    print(visible(line), file=sys.stderr)


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))
