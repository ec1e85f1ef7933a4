"""Triton's cache for the tests: `TRITON_CACHE_MANAGER=tests.triton_cache:Manager`.

Triton's key covers its own version and the text of each jitted function. That is too little: of a
constexpr it sees only the repr, so after a change to a property of a plan it hands back the old
kernel. It is also too much: one more branch in a device function has every kernel compiled again.

So Triton's entries are kept apart for each state of kernels/. Behind them is a second store, whose
key is the IR that the front end makes of the present source.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import shutil
import time
from pathlib import Path

from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.cache import FileCacheManager, get_cache_manager, triton_key

KERNELS = Path(__file__).parent.parent / "kernels"
_KEPT_SECONDS = 3 * 3600  # after its last use, since another checkout may still be running in it
_UNREAD = (".source", ".llir")  # two thirds of an entry's size


@functools.cache
def folder(cache: str, source: Path = KERNELS) -> Path:
    """For this state of the source. It also removes those of states that lie unused."""
    digest = hashlib.sha256()
    for path in sorted(source.rglob("*.py")):
        digest.update(repr((path.relative_to(source).as_posix(), path.read_bytes())).encode())
    own = Path(cache, "fusedmlp-tests", digest.hexdigest()[:16])
    own.mkdir(parents=True, exist_ok=True)
    own.touch()
    for other in own.parent.iterdir():
        with contextlib.suppress(OSError):  # another process may be removing it too
            if time.time() - other.stat().st_mtime > _KEPT_SECONDS:
                shutil.rmtree(other)
    return own


class Manager(FileCacheManager):
    def get_group(self, filename):
        """Only a kernel has a group, and Triton asks for it before it stores any file."""
        self.cache_dir = str(folder(knobs.cache.dir) / self.key)
        os.makedirs(self.cache_dir, exist_ok=True)
        return super().get_group(filename)

    def put(self, data, filename, binary=True):
        return super().put("" if filename.endswith(_UNREAD) else data, filename, binary)


class _BackEnd:
    """The stages of one compilation that follow the front end. It runs them only for new IR."""

    def __init__(self, stages, settings):
        self._stages, self._settings, self._outputs = stages, settings, None

    def stage(self, name, module, metadata):
        if self._outputs is None:
            # Without line numbers, which only a profiler reads.
            key = hashlib.sha256(f"{self._settings}{module.str_nodebug()}".encode())
            store = get_cache_manager(key.hexdigest())
            if not store.has_file("stages.pickle"):
                store.put(pickle.dumps(self._run(module, metadata)), "stages.pickle")
            self._outputs, learnt = pickle.loads(Path(store.get_file("stages.pickle")).read_bytes())
            metadata.update(learnt)
        return self._outputs.get(name, "")

    def _run(self, module, given):
        outputs, metadata = {}, dict(given)
        for name, stage in self._stages.items():
            module = stage(module, metadata)
            if f".{name}" not in _UNREAD:
                outputs[name] = module if isinstance(module, bytes) else str(module)
        return outputs, {k: v for k, v in metadata.items() if k not in given or given[k] != v}


def _add_stages(backend, stages, options, language, add=CUDABackend.add_stages):
    add(backend, stages, options, language)
    variables = sorted(get_cache_invalidating_env_vars().items())
    later = {name: stage for name, stage in stages.items() if name != "ttir"}
    back_end = _BackEnd(later, (triton_key(), backend.hash(), options.hash(), variables))
    stages.update({name: functools.partial(back_end.stage, name) for name in later})


CUDABackend.add_stages = _add_stages
