"""The statements at which tracing stopped, for `explain` to name."""

import linecache
import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from traceback import FrameSummary
from types import CodeType

import torch
from torch import nn

_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[1]
_NOT_THE_USERS = (*(f"{folder}{os.sep}" for folder in _LIBRARIES), "<Sequential>")

_by_file: dict[str, dict[int, str]] = {}  # and by the line of the function that was being traced
_by_sequential = weakref.WeakKeyDictionary[nn.Module, str]()  # these all share one function


def note(
    code: CodeType, line: int, owner: object, stack: Iterable[FrameSummary] | None, what: str
) -> None:
    """The statement itself may be in a function that this line calls."""
    places = [(code.co_filename, line), *((f.filename, f.lineno or 0) for f in stack or ())]
    own = [place for place in places if not place[0].startswith(_NOT_THE_USERS)]
    if own:
        file, number = own[-1]
        text = linecache.getline(file, number).strip()
        what = f"{Path(file).name}:{number}{f' `{text}`' if text else ''} ({what})"
    if not code.co_filename.startswith(_NOT_THE_USERS):
        _by_file.setdefault(code.co_filename, {})[line] = what
    elif isinstance(owner, nn.Sequential):
        _by_sequential[owner] = what


def nearest(modules: Iterable[nn.Module], frames: Iterable[tuple[CodeType, int]]) -> str:
    """For a call from these modules and lines, the innermost first. Empty if there is none."""
    for module in modules:
        if isinstance(module, nn.Sequential) and module in _by_sequential:
            return _by_sequential[module]
    for code, line in frames:
        known = _by_file.get(code.co_filename, {})
        if own := [each for *_, each in code.co_lines() if each in known]:
            return known[min(own, key=lambda each: (abs(each - line), -each))]
    return ""
