"""A pytest plugin for the GPU report: only tests that use the GPU, and each failure at once."""

import os

import pytest


def needs_nvidias_tools(item: pytest.Item) -> bool:
    """It compiles for an absent card, or runs in the emulator."""
    marks = {mark.name for mark in item.iter_markers()}
    emulated = "emulate" in getattr(item, "fixturenames", ()) or "[emulated" in item.name
    return emulated or bool(marks & {"compiles", "emulated"})


def _uses_gpu(item: pytest.Item) -> bool:
    fixtures = set(getattr(item, "fixturenames", ()))
    if needs_nvidias_tools(item):
        return False
    return (
        bool(fixtures & {"launches", "device"})
        or hasattr(getattr(item, "module", None), "DEVICE")
        or item.get_closest_marker("skipif") is not None  # it depends on the machine
    )


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    config.hook.pytest_deselected(items=[item for item in items if not _uses_gpu(item)])
    items[:] = filter(_uses_gpu, items)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    """pytest itself prints tracebacks at its end, which a run that is cut short never reaches."""
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)
