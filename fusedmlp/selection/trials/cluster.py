"""Reaching Ray, and starting a local instance that talks to nothing beyond this machine.

Left alone, Ray does three things at start-up that a local instance has no use for (read in 2.61):

- It finds its address from the route to a public DNS server, and listens there. Asking for
  127.0.0.1 does not help, but its single-machine mode does.
- It asks cloud metadata addresses which cloud it is in, even with the dashboard and usage
  reporting off, unless the home folder holds a ray_bootstrap_config.yaml.
- It asks Google's metadata server about any TPU that it finds.
"""

import importlib
import importlib.util
import logging
import os
import re
import site
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from fusedmlp import resources
from fusedmlp.errors import InputError

_ADDRESS = re.compile(r"(?P<client>ray://)?\[?(?P<host>[\w.:-]+?)\]?:(?P<port>\d{1,5})")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_CONNECT_SECONDS = 5
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


def check_address(address: object) -> None:
    """What can be known before any time is spent on measuring."""
    found = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if address not in ("local", "auto") and not (found and int(found["port"]) < 2**16):
        raise InputError(
            f"--ray must be local, auto, HOST:PORT or ray://HOST:PORT, not {address!r:.60}"
        )
    if importlib.util.find_spec("ray") is None:
        raise InputError("--ray needs Ray: pip install 'fusedmlp[ray]'")
    if found:  # Ray itself would retry for minutes
        try:
            socket.create_connection((found["host"], int(found["port"])), _CONNECT_SECONDS).close()
        except OSError as error:
            raise InputError(f"no Ray cluster answers at {address}: {error}") from None


@contextmanager
def connect(address: str) -> Iterator[Any]:
    """Yield the `ray` module, connected. A connection that the caller has made is used and kept."""
    ray = importlib.import_module("ray")
    if ray.is_initialized():
        yield ray
        return
    found = _ADDRESS.fullmatch(address)
    with ExitStack() as stack:
        stack.enter_context(_environment({"RAY_USAGE_STATS_ENABLED": "0"}))
        if address == "local" or (found and found["host"] in _LOOPBACK):
            stack.enter_context(_single_machine_mode())
        stack.callback(ray.shutdown)
        try:
            if address == "local":
                _start(ray)
            else:
                ray.init(address, **_QUIET)
        except (OSError, RuntimeError, ValueError, ImportError) as error:
            raise InputError(f"cannot use Ray at {address}: {error}") from None
        yield ray


@cache
def _stand_in_home() -> tempfile.TemporaryDirectory[str]:
    """One for the process: Ray leaves an access token there, which a second start must find."""
    home = tempfile.TemporaryDirectory(prefix="fusedmlp-ray-")
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}\n")
    return home


def _start(ray: Any) -> None:
    home = _stand_in_home().name
    # What Ray and its workers would have found through the real home folder.
    kept = {
        "PYTHONUSERBASE": site.getuserbase(),
        "TRITON_HOME": str(Path.home()),
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),
    }
    if os.path.exists(token := Path.home() / ".ray" / "auth_token"):
        kept["RAY_AUTH_TOKEN_PATH"] = str(token)
    kept = {name: os.environ.get(name) or value for name, value in kept.items()}
    # Ray finds a container's cores by itself, and starts a worker on each whatever the memory.
    room = resources.workers()
    fewer = {"num_cpus": room} if room < resources.cores() else {}
    with _environment({**kept, "HOME": home, "USERPROFILE": home}):
        ray.init("local", include_dashboard=False, resources={"TPU": 0}, **fewer, **_QUIET)


@contextmanager
def _single_machine_mode() -> Iterator[None]:
    """Ray reads the variable on import, so this process needs the constant set as well."""
    constants: Any = importlib.import_module("ray._private.ray_constants")
    if not hasattr(constants, "ENABLE_RAY_CLUSTER"):
        raise InputError(
            "this version of Ray cannot be held to the loopback address; "
            "start it yourself and pass --ray auto"
        )
    before, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, False
    try:
        with _environment({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}):
            yield
    finally:
        constants.ENABLE_RAY_CLUSTER = before


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
