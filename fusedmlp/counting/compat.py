"""The private names of PyTorch that reading a checkpoint needs."""

from typing import IO

from torch import _weights_only_unpickler as unpickler


def refused_globals(stream: IO[bytes]) -> set[str]:
    """The classes and functions of the next pickle that a weights-only load would refuse.

    `get_unsafe_globals_in_checkpoint` does the same, but not for the format before zip.
    """
    allowed = unpickler._get_allowed_globals().keys() | unpickler._get_user_allowed_globals().keys()
    return unpickler.get_globals_in_pkl(stream) - allowed
