"""The result record and its file. docs/reference/benchmarking.md has the fields. Imports no torch.

A later format version may add fields, each with a default. It never changes or drops one, so that
every file ever written stays readable.
"""

import dataclasses
import json
import math
import typing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar

from fusedmlp.errors import InputError
from fusedmlp.files import user_path, write_atomically
from fusedmlp.shapes.shape import Shape
from fusedmlp.wording import byte_size, plural

FORMAT = "fusedmlp-bench"
FORMAT_VERSION = 3
FIRST_ORDER_MODES = ("inference", "training")
DERIVATIVE_MODES = ("eikonal", "pinn")  # training on the network's derivatives; since version 2
MODES = (*FIRST_ORDER_MODES, *DERIVATIVE_MODES)
BLOCKS = ("plain", "residual")  # the second since version 2
OURS = ("fused", "fused-graph", "frozen")  # the other implementations are opponents
OUT_OF_MEMORY = "out of memory"
NOT_APPLICABLE = "not applicable"
_LARGEST_FILE = 256 * 2**20

_Record = TypeVar("_Record")


@dataclass(frozen=True, kw_only=True)
class Environment:
    device: str  # "cpu" or "cuda"
    hardware: str  # the name of that device
    cpu: str
    threads: int
    capability: str | None = None
    gpu_memory_bytes: int | None = None
    tf32: bool = False
    system: str
    python: str
    torch: str
    triton: str | None = None
    cuda: str | None = None
    fusedmlp: str
    commit: str | None = None
    backend: str = "auto"

    def describe_hardware(self) -> str:
        if self.device == "cpu":
            return f"{self.hardware}, {plural(self.threads, 'thread')}"
        return f"{self.hardware} ({self.capability}), TF32 {'on' if self.tf32 else 'off'}"

    def describe_software(self) -> str:
        versions = {
            "fusedmlp": self.fusedmlp,
            "commit": self.commit,
            "Python": self.python,
            "torch": self.torch,
            "Triton": self.triton,
            "CUDA": self.cuda,
            "backend": None if self.backend == "auto" else self.backend,
        }
        return ", ".join(f"{name} {version}" for name, version in versions.items() if version)

    def __str__(self) -> str:
        return f"{self.describe_hardware()}\n{self.describe_software()}"


@dataclass(frozen=True, kw_only=True)
class Result:
    """One implementation of one case. It holds either its times or an `error`."""

    sizes: tuple[int, ...]
    parameters: int
    rows: int
    mode: str
    implementation: str
    path: str | None = None
    median_us: float | None = None
    p25_us: float | None = None
    p75_us: float | None = None
    p99_us: float | None = None
    samples: int | None = None
    device_us: float | None = None
    peak_bytes: int | None = None
    matrix_share: float | None = None
    copy_share: float | None = None
    error: str | None = None
    dtype: str
    autocast: bool = False
    bias: bool = True
    activation: str = "relu"
    output_activation: str | None = None
    layer_norm: bool = False
    block: str = "plain"
    dropout: float = 0.0  # since version 3
    members: int = 0  # since version 3
    grid: bool = False  # behind a hash grid; since version 3
    source: str | None = None  # who runs this network
    sweep: str = "shapes"
    configuration: str | None = None  # set where one kernel configuration was forced

    @property
    def shape(self) -> Shape:
        return Shape(self.sizes, self.bias)

    @property
    def failure(self) -> str | None:
        """Its kind. A record stores an error as a fixed code, and after a colon any details."""
        return self.error and self.error.partition(": ")[0]

    @property
    def out_of_memory(self) -> bool:
        return self.failure == OUT_OF_MEMORY

    @property
    def is_fault(self) -> bool:
        """A missing opponent or a shape too large is news. This package failing is a fault."""
        return bool(self.error) and self.implementation in OURS and not self.out_of_memory


@dataclass(frozen=True, kw_only=True)
class Ceiling:
    """What the device reached on one large matrix product and one large copy."""

    dtype: str
    flops_per_second: float
    bytes_per_second: float


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True, kw_only=True)
class Run:
    """The content of one record file."""

    created: str = field(default_factory=_now)
    complete: bool = True  # False in the file of a run that is under way or was cut short
    environment: Environment
    ceilings: tuple[Ceiling, ...] = ()
    results: tuple[Result, ...]


def as_document(run: Run) -> dict[str, Any]:
    """In the oldest version that can hold it, so that earlier releases read what they can."""
    newer = any(r.mode in DERIVATIVE_MODES or r.block != "plain" for r in run.results)
    version = 3 if any(r.grid or r.dropout or r.members for r in run.results) else 2 if newer else 1
    return {"format": FORMAT, "format_version": version, **dataclasses.asdict(run)}


def write_run(path: Path, run: Run) -> None:
    document = as_document(run)
    # A line per result keeps a committed file short and its changes readable.
    lines = ",\n".join(f"  {json.dumps(row, allow_nan=False)}" for row in document.pop("results"))
    head = json.dumps(document, indent=1, allow_nan=False).removesuffix("\n}")
    write_atomically(path, f'{head},\n "results": [\n{lines}\n ]\n}}\n'.encode())


def read_run(path: str | Path) -> Run:
    """Read what `fusedmlp bench` saved or printed with --json, in this or any earlier release."""
    try:
        return _run(_load(user_path(path)))
    except InputError as error:
        raise InputError(f"cannot read the benchmark records {path}: {error}") from None


def _load(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(str(error.strerror).lower()) from None
    if len(content) > _LARGEST_FILE:
        raise InputError(f"it is over {byte_size(_LARGEST_FILE)}")
    if not content.strip():
        raise InputError("it is empty")
    try:
        return json.loads(content)  # from bytes it also takes a BOM and PowerShell's UTF-16
    except json.JSONDecodeError as error:
        raise InputError(f"it is not valid JSON at line {error.lineno}: {error.msg}") from None
    except (ValueError, RecursionError):
        raise InputError("it is not JSON text") from None


def _run(document: Any) -> Run:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError("it was not written by `fusedmlp bench`")
    version = _value(int, document.get("format_version"), "format_version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"it has format version {version} and this release reads up to {FORMAT_VERSION}; "
            "upgrade fusedmlp"
        )
    run = _record(Run, document, "")
    _one_of(("cpu", "cuda"), run.environment.device, "environment.device")
    # A tool without nulls, such as a spreadsheet, writes "no error" as empty text.
    results = [dataclasses.replace(r, error=(r.error or "").strip() or None) for r in run.results]
    for index, result in enumerate(results):
        try:
            _validate(result)
        except InputError as error:
            raise InputError(f"results[{index}]: {error}") from None
    return dataclasses.replace(run, results=tuple(results))


def _one_of(names: tuple[str, ...], given: str, where: str) -> None:
    """Readers filter on these fields, and would pass over a misspelt one in silence."""
    if given not in names:
        raise InputError(f"{where} must be one of {', '.join(names)}, not {given!r:.40}")


def _validate(result: Result) -> None:
    _one_of(MODES, result.mode, "mode")
    _one_of(BLOCKS, result.block, "block")
    _one_of(("float32", "float16", "bfloat16"), result.dtype, "dtype")
    if result.parameters < result.shape.parameters:
        raise InputError(f"{result.shape} has more than {result.parameters:,} parameters")
    if result.rows == 0:
        raise InputError("rows is zero")
    times = (result.median_us, result.p25_us, result.p75_us, result.p99_us)
    if result.error is None and not all(times):
        raise InputError("it has neither an error nor all of median_us, p25_us, p75_us and p99_us")


def _record(kind: type[_Record], given: Any, where: str) -> _Record:
    if not isinstance(given, dict):
        raise InputError(f"{where.rstrip('.')} must be an object")
    values = {}
    for item in dataclasses.fields(typing.cast(Any, kind)):
        if item.name in given:
            values[item.name] = _value(item.type, given[item.name], where + item.name)
        elif item.default is dataclasses.MISSING:
            raise InputError(f"{where}{item.name} is missing")
    return kind(**values)


def _value(kind: Any, given: Any, where: str) -> Any:
    """`given` as the annotated type. Every number in a record is finite and not negative."""
    if isinstance(kind, UnionType):
        (kind,) = set(typing.get_args(kind)) - {NoneType}
        if given is None:
            return None
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return _record(kind, given, f"{where}.")
    if typing.get_origin(kind) is tuple:
        if not isinstance(given, list):
            raise InputError(f"{where} must be a list")
        item = typing.get_args(kind)[0]
        return tuple(_value(item, value, f"{where}[{index}]") for index, value in enumerate(given))
    if kind in (int, float):
        is_number = type(given) in (int, float) and 0 <= given < 1e30
        if is_number and (kind is float or given == math.floor(given)):
            return kind(given)
    elif isinstance(given, kind):
        return given
    wanted = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}[kind]
    least = " of at least 0" if kind in (int, float) else ""
    raise InputError(f"{where} must be {wanted}{least}, not {json.dumps(given):.40}")
