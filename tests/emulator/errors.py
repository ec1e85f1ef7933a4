"""What a launch can raise."""

from collections.abc import Sequence
from dataclasses import dataclass

from tests.emulator.isa import Kind


class Unsupported(Exception):
    """The emulator does not know this PTX. It says nothing about the kernel."""


@dataclass(frozen=True)
class Finding:
    kind: Kind
    detail: str  # of the first occurrence
    times: int
    where: str  # the instruction, and its line in the source

    def __str__(self) -> str:
        return f"{self.kind.name}: {self.detail} ({self.times}×)\n    at {self.where}"


class Fault(Exception):
    """The kernel did something that a GPU traps, or leaves undefined."""

    def __init__(self, kernel: str, findings: Sequence[Finding]) -> None:
        shown = "\n".join(map(str, findings[:4]))
        super().__init__(f"{kernel} has {len(findings)} faulty instruction(s)\n{shown}")
        self.findings = tuple(findings)
        self.kinds = {finding.kind for finding in findings}
