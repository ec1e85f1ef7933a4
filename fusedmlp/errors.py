"""The error for input that the user can correct, and the answer that is no error."""

from dataclasses import dataclass


class InputError(ValueError):
    """One line that names the cause. The command line prints it without a traceback."""


@dataclass(frozen=True)
class Refusal:
    """Why the kernels do not take something. It is returned, and PyTorch does the work."""

    reason: str
    lasting: bool = True  # whether the same question will get the same answer

    def __str__(self) -> str:
        return self.reason
