"""The error for input that the user can correct, and the answer that is no error."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


class InputError(ValueError):
    """One line that names the cause. The command line prints it without a traceback."""


@contextmanager
def framed(before: str, after: str = "") -> Iterator[None]:
    """Put these words around the message of any InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{before}{error}{after}") from None


@dataclass(frozen=True)
class Refusal:
    """Why the kernels do not take something. It is returned, and PyTorch does the work."""

    reason: str
    lasting: bool = True  # whether the same question will get the same answer

    def __str__(self) -> str:
        return self.reason
