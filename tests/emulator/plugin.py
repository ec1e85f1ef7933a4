"""Running tests in a process that compiles kernels, since pytest's own interprets them.

A kernel is interpreted or compiled for the life of a process, and a new process spends seconds on
imports. So each pytest process has one such companion, started at first need.
"""

import gc
import importlib
import inspect
import multiprocessing
import os
import pickle
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache, partial

import pytest
import torch

from tests.emulator import native


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "emulated: the whole test runs in the compiling process, and takes no fixtures"
    )


def pytest_unconfigure():
    if _companion.cache_info().currsize:
        _companion().shutdown(cancel_futures=True)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("emulated"):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    _call(partial(pyfuncitem.obj, **{name: pyfuncitem.funcargs[name] for name in names}))
    return True


@pytest.fixture
def emulate():
    """`emulate(90, function, *arguments)` is the function's result under `emulated(90)`.

    The function must stand at the top of a module, and its arguments and result must pickle.
    """

    def run(architecture, function, /, *arguments, **options):
        return _call(partial(_emulated, architecture, partial(function, *arguments, **options)))

    return run


def _emulated(architecture, work):
    from tests.emulator.project import emulated

    with emulated(architecture):
        return work()


@cache
def _companion():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_prepare)


def _prepare():
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the emulator takes CPU tensors
    torch.set_num_threads(1)
    importlib.import_module("tests.emulator.project")
    gc.freeze()  # or every search for tensors would pass over all that is imported


def _call(work):
    if obstacle := native.obstacle():
        pytest.skip(obstacle)
    try:
        # Pickled here, or multiprocessing would move every tensor to shared memory.
        failure, result = _companion().submit(_answer, pickle.dumps(work)).result()
    except BrokenProcessPool:
        _companion.cache_clear()  # later tests get a new one
        raise
    if failure:
        pytest.fail(failure, pytrace=False)
    return pickle.loads(result)


def _answer(work):
    """Errors travel as text, since neither Triton's nor pytest's own survive pickling."""
    torch.manual_seed(0)
    try:
        return None, pickle.dumps(pickle.loads(work)())
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc(), None
