"""--help in plain words, where Typer would write `[default: (20k)]` and `<int range> [x>=1]`."""

from types import SimpleNamespace
from typing import Any

from typer.core import TyperCommand, TyperOption

_METAVARS = {"int": "N", "integer": "N", "float": "X", "path": "PATH", "file": "FILE"}


class PlainCommand(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        for parameter in self.params:  # in place, since nothing is parsed after the help
            _reword(parameter)
        super().format_help(ctx, formatter)


def _reword(parameter: Any) -> None:
    if default := _default(parameter):
        parameter.help = f"{parameter.help or ''} Default: {default}.".lstrip()
    parameter.show_default = False
    if getattr(parameter, "is_flag", False) or hasattr(parameter.type, "choices"):
        return
    if isinstance(parameter, TyperOption):
        kind = parameter.type.name.split()[0]
        parameter.metavar = parameter.metavar or _METAVARS.get(kind, "TEXT")
    parameter.type = SimpleNamespace(name="", get_metavar=lambda *_, **__: "")


def _default(parameter: Any) -> str | None:
    if isinstance(parameter.show_default, str):
        return parameter.show_default
    if not parameter.show_default or parameter.default is None:
        return None
    if getattr(parameter, "is_flag", False):
        names = parameter.opts if parameter.default else parameter.secondary_opts
        return names[0] if names else None
    return str(parameter.default)
