"""How every message and report writes a count, a size and a duration."""


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def byte_size(size: float) -> str:
    return _in_units(size, ("B", "kB", "MB", "GB", "TB", "PB"))


def duration(microseconds: float) -> str:
    return _in_units(microseconds, ("µs", "ms", "s"))


def _in_units(amount: float, units: tuple[str, ...]) -> str:
    """To three digits. Each unit is a thousand of the one before."""
    while amount >= 999.5 and len(units) > 1:
        amount, units = amount / 1000, units[1:]
    return f"{amount:,.0f} {units[0]}" if amount >= 100 else f"{amount:.3g} {units[0]}"
