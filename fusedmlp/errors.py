"""The error for input that the user can correct."""


class InputError(ValueError):
    """One line that names the cause. The command line prints it without a traceback."""
