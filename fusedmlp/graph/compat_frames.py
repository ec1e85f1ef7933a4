"""What becomes of each function that a compiled call runs, by Dynamo's private names.

Importing this loads Dynamo.
"""

import collections
import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._dynamo import config, eval_frame, guards, trace_rules
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import BackendCompilerFailed, TorchRuntimeError
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy, GuardedCode
from torch._dynamo.utils import orig_code_map
from torch._guards import CompileId
from torch._subclasses.fake_tensor import FakeTensor

from fusedmlp.compat import customised
from fusedmlp.dispatch.backend import settings
from fusedmlp.dispatch.reports import strict_error
from fusedmlp.graph import plain, stops
from fusedmlp.graph.compat import Backend
from fusedmlp.graph.compat_statements import only_plain
from fusedmlp.graph.shortfall import Tally

# Dynamo allows 8 for all instances of a class together. Row counts, grad mode, autocast and
# `training` each double what one model needs.
MOST_VARIANTS = 64
_SEQUENTIAL = nn.Sequential.forward.__code__
_NOT_WARM = (
    "a CUDA graph is being captured, and no warm-up call had this number of rows and these modes"
)


def traced(
    function: Callable[..., Any], backend: Backend, tally: Tally, *, under_vmap: bool = False
) -> Callable[..., Any]:
    """As torch.compile, with Dynamo set up so that the function behaves as it does in eager."""
    # Dynamo's patches would last, and hold for the whole process: one of them switches off the
    # checks of torch.distributions.
    with compile_lock, mock.patch.object(eval_frame.TorchPatcher, "patch", lambda: None):
        context: Any = torch._dynamo.optimize(backend)
    if hasattr(context, "callback"):  # it has none if Dynamo is switched off
        context.enter_exit_hooks.clear()
        context.callback = _Converter(context.callback, tally, under_vmap)
    return context(function)


def _left_alone(inner: Any = FrameAction.SKIP) -> ConvertFrameReturn:
    """For this call only."""
    strategy = FrameExecStrategy(FrameAction.SKIP, inner)
    return ConvertFrameReturn(frame_exec_strategy=strategy, apply_to_code=False)


class _Converter:
    """Dynamo calls this only for a frame that it has no graph for, so it costs a call nothing."""

    def __init__(self, convert: Any, tally: Tally, under_vmap: bool) -> None:
        self._within = _allowing_vmap if under_vmap else contextlib.nullcontext
        self._torchdynamo_orig_backend, self._tally = convert, tally
        self._variants, self._growth = collections.Counter[CodeType](), plain.Growth()

    def __call__(self, frame: Any, *arguments: Any) -> Any:
        code = frame.f_code
        if plain.defined_in(plain.NEVER_TRACED, frame.f_globals):
            return _left_alone()
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            if not _skips(code, trace_rules.check, code):
                if settings.now.strict:
                    raise strict_error(_NOT_WARM)
                self._tally.warn_once(f"fusedmlp.compile runs unfused: {_NOT_WARM}.")
            return _left_alone()
        self._variants[code] += 1
        if self._variants[code] <= MOST_VARIANTS:
            return self._convert(frame, arguments)
        if self._variants[code] == MOST_VARIANTS + 1:
            warnings.warn(
                f"fusedmlp.compile has traced {code.co_name} {MOST_VARIANTS} times, and "
                "runs further variants unfused. TORCH_LOGS=recompiles shows what keeps changing.",
                stacklevel=2,
            )
        return _left_alone()

    def _convert(self, frame: Any, arguments: tuple[Any, ...]) -> Any:
        attempts = _Attempts(frame, self._tally)
        try:
            with (
                _like_eager(frame.f_code),
                only_plain(self._growth),
                attempts.watched(),
                self._within(),
            ):
                result = self._torchdynamo_orig_backend(frame, *arguments)
        except TorchRuntimeError:  # eager raises the error that the user knows
            return _left_alone()
        except BackendCompilerFailed as error:
            if settings.now.strict:
                raise
            failure = f"{type(error.inner_exception).__name__}: {error.inner_exception}"
            self._tally.warn_once(f"fusedmlp.compile leaves a function to PyTorch, after {failure}")
            result = ConvertFrameReturn()
        except Exception as error:
            attempts.note(error)
            result = ConvertFrameReturn()
        return attempts.remembered(result)


class _Attempts:
    """The traces of one frame that Dynamo gave up.

    It would keep to such a verdict for good, and for every instance of the class. Here a verdict
    holds while its possible causes do: the classes and hooks of modules, and flags.
    """

    def __init__(self, frame: Any, tally: Tally) -> None:
        self._frame, self._tally, self._failed = frame, tally, False
        self._scope = {**guards._get_closure_vars(), "G": frame.f_globals, "_hooked": customised}
        self._conditions: dict[str, None] = {}

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        usual_step, usual_log = InstructionTranslator.step, InstructionTranslator.log_graph_break

        def step(tx: Any) -> bool:
            try:
                return usual_step(tx)
            except Exception:
                self._failed = True
                for guard in list(tx.output.guards):
                    self._keep(guard.name)
                raise

        def log(tx: Any, code_options: Any, reason: str, exc: Any) -> None:
            self.note(exc, tx.lineno)
            usual_log(tx, code_options, reason, exc)

        patches = mock.patch.multiple(InstructionTranslator, step=step, log_graph_break=log)
        with patches, self._tally.counting():
            yield

    def note(self, error: Any, line: int | None = None) -> None:
        self._failed, code = True, self._frame.f_code
        while getattr(error.__context__, "gb_type", None):  # such as what broke inside a loop
            error = error.__context__
        what = getattr(error, "gb_type", None) or "Dynamo cannot trace it"
        owner, stack = self._frame.f_locals.get("self"), getattr(error, "real_stack", ())
        stops.note(code, line or code.co_firstlineno, owner, stack, what)

    def _keep(self, name: str) -> None:
        try:
            value = eval(name, self._scope, {"L": self._frame.f_locals})
        except Exception:  # a guard on global state, or on an attribute that is absent
            return
        if isinstance(value, nn.Module):
            self._scope[kind := f"_class_{id(type(value))}"] = type(value)
            hooked = f"_hooked([m]) is {customised([value])}"
            self._conditions[f"type(m := {name}) is {kind} and {hooked}"] = None
        elif isinstance(value, bool | None) and ".forward" not in name and name.startswith("L"):
            self._conditions[f"{name} is {value}"] = None

    def remembered(self, result: ConvertFrameReturn) -> ConvertFrameReturn:
        if not self._failed:
            return result
        if result.guarded_code is None:
            self._tally.note_stop(self._frame.f_code, self._frame.f_locals.get("self"))
            manager: Any = guards.GuardManagerWrapper()
            manager.diff_guard_root, manager.closure_vars = manager.root, {}
            manager.global_scope = {"G": self._frame.f_globals}
            code = _unrolling() if self._frame.f_code is _SEQUENTIAL else self._frame.f_code
            orig_code_map[code] = self._frame.f_code  # for Dynamo's account of recompiles
            entry = GuardedCode(code, manager, CompileId(frame_id=0, frame_compile_id=0))
            default = FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT)
            result = ConvertFrameReturn(frame_exec_strategy=default, guarded_code=entry)
        if self._conditions:
            root = result.guarded_code.guard_manager.root  # type: ignore[union-attr]
            check = eval(f"lambda L: {' and '.join(self._conditions)}", self._scope)
            root.add_lambda_guard(check, ["a module or a flag has changed"], None)
        return result


def _unrolling() -> CodeType:
    """In place of Sequential's loop, at which Dynamo cannot break. Its globals are PyTorch's."""
    code = eval("lambda self, input: [...][0](len(self))(self, input)").__code__
    constants = (functools.cache(_unrolled) if each is ... else each for each in code.co_consts)
    return code.replace(co_name="forward", co_consts=tuple(constants))


def _unrolled(length: int) -> Any:
    names = [f"module_{index}" for index in range(length)]
    lines = [f"[{', '.join(names)}] = modules", *(f"x = {name}(x)" for name in names), "return x"]
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile("\n ".join(["def forward(modules, x):", *lines]), "<Sequential>", "exec"), scope)
    return scope["forward"]


@contextlib.contextmanager
def _like_eager(code: CodeType) -> Iterator[None]:
    """Dynamo's settings while it traces one frame."""
    with (
        compile_lock,  # first, or two threads could undo each other's patches out of order
        config.patch(
            recompile_limit=2**30,
            accumulated_recompile_limit=2**30,
            allow_rnn=True,  # or a recurrent policy's whole forward is left to eager
            allow_unspec_int_on_nn_module=True,  # or a step counter makes each call a variant
            rewrite_assert_with_torch_assert=False,  # on a GPU, that assertion ends the process
            skip_guards_on_constant_func_defaults=False,
            record_runtime_overhead=False,  # marks for the profiler, at 3 µs a call
        ),
        mock.patch.object(trace_rules, "check", functools.partial(_skips, code, trace_rules.check)),
        mock.patch.object(logging.getLogger(FakeTensor.__module__), "disabled", True),
    ):
        yield


def _allowing_vmap() -> Any:
    """Dynamo traces under vmap only for its backend "eager". Ours too runs a graph as it is."""
    return mock.patch.object(InstructionTranslator, "_throw_if_in_functorch", lambda _: None)


def _skips(first: CodeType, usual: Any, code: Any, *arguments: Any, **options: Any) -> bool:
    """Dynamo would not start at a Sequential, such as one under DDP or after a graph break."""
    return not (code is first is _SEQUENTIAL) and usual(code, *arguments, **options)
