"""Which device and dtype to use, and the hardware and software that a measurement ran on."""

import importlib.metadata
import json
import os
import platform
import re
import subprocess
from pathlib import Path

import torch

import fusedmlp
from fusedmlp.compat import uses_tf32
from fusedmlp.errors import InputError
from fusedmlp.latency.records import Environment

_DTYPES = {
    torch.float32: ("float32", "fp32", "float"),
    torch.float16: ("float16", "fp16", "half"),
    torch.bfloat16: ("bfloat16", "bf16"),
}


def resolve_device(name: str | torch.device | None = None) -> torch.device:
    """The device, with its index if it is a GPU. The default is a GPU where there is one."""
    text = str(name or "auto").strip().lower()
    if text == "auto":
        text = "cuda" if torch.cuda.is_available() else "cpu"
    if text in ("cpu", "cpu:0"):
        return torch.device("cpu")
    match = re.fullmatch(r"(?:cuda|gpu)(?::([0-9]{1,6}))?", text)
    if not match:
        raise InputError(f"cannot measure on the device {text!r:.40}: use cpu, cuda or cuda:N")
    if not torch.cuda.is_available():
        cause = "PyTorch finds no GPU" if torch.version.cuda else "this PyTorch has no CUDA support"
        raise InputError(f"the device {text} is not available: {cause}; use the device cpu")
    index, count = int(match[1] or torch.cuda.current_device()), torch.cuda.device_count()
    if index >= count:
        raise InputError(f"the device {text} is not available: the last GPU is cuda:{count - 1}")
    return torch.device("cuda", index)


def resolve_dtype(name: str | torch.dtype) -> torch.dtype:
    text = str(name).strip().lower().removeprefix("torch.")
    for dtype, names in _DTYPES.items():
        if text in names:
            return dtype
    raise InputError(f"cannot measure the dtype {text!r:.40}: use float32, float16 or bfloat16")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_environment(device: str | torch.device | None = None) -> Environment:
    device = resolve_device(device)
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    cpu = _cpu_name()
    return Environment(
        device=device.type,
        hardware=gpu.name if gpu else cpu,
        cpu=cpu,
        threads=torch.get_num_threads(),
        capability=f"sm_{gpu.major}{gpu.minor}" if gpu else None,
        gpu_memory_bytes=gpu.total_memory if gpu else None,
        tf32=uses_tf32(device),
        system=f"{platform.system()} {platform.machine()}",
        python=platform.python_version(),
        torch=str(torch.__version__),
        triton=_installed_version("triton"),
        cuda=torch.version.cuda if gpu else None,
        fusedmlp=fusedmlp.__version__,
        commit=_checkout_commit() or _installed_commit(),
        backend=os.environ.get("FUSEDMLP_BACKEND") or "auto",
    )


def _cpu_name() -> str:
    try:
        found = re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.M)
    except OSError:
        found = None
    return " ".join(found[1].split()) if found else platform.processor() or platform.machine()


def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _checkout_commit() -> str | None:
    root = Path(fusedmlp.__file__).resolve().parents[1]
    # Git searches upwards, and would report the project that holds the virtual environment.
    if not ((root / ".git").exists() and (root / "kernels").is_dir()):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None


def _installed_commit() -> str | None:
    """pip notes the commit of a package that it installed from a git URL."""
    try:
        origin = importlib.metadata.distribution("fusedmlp").read_text("direct_url.json")
        return str(json.loads(origin or "{}")["vcs_info"]["commit_id"])[:12]
    except (importlib.metadata.PackageNotFoundError, KeyError, ValueError):
        return None
