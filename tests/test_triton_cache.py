import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch

from fusedmlp.kernels import compat

triton = pytest.importorskip("triton")
tl = triton.language
triton_cache = pytest.importorskip("tests.triton_cache")


@pytest.fixture
def checkout(tmp_path):
    return shutil.copytree(triton_cache.KERNELS, tmp_path / "kernels")


@pytest.fixture
def folder(tmp_path):
    """As a new process finds it."""
    return lambda *source: triton_cache.folder.__wrapped__(str(tmp_path / "cache"), *source)


def test_checkouts_share_a_folder_until_any_file_of_the_kernels_changes(checkout, folder):
    folders = {folder(), folder(checkout)}
    assert len(folders) == 1
    files = list(checkout.rglob("*.py"))
    for path in files:
        path.write_bytes(path.read_bytes() + b"\n")
        folders.add(folder(checkout))
    assert len(folders) == len(files) + 1 > 1


def test_only_other_folders_that_lie_unused_are_removed(folder):
    own = folder()
    folders = own, own.with_name("in-use"), own.with_name("unused")
    for each in folders:
        (each / "kernel").mkdir(parents=True)
    for each in folders[::2]:
        os.utime(each, (0, 0))
    folder()
    assert [(each / "kernel").exists() for each in folders] == [True, True, False]


@dataclass(frozen=True)
class Plan:
    number = 1234  # no field, so Triton's key misses it


@triton.jit
def fill(out_ptr, PLAN: tl.constexpr):
    tl.store(out_ptr + tl.arange(0, 256), PLAN.number)


@pytest.mark.emulated
def test_after_an_edit_only_what_it_changes_is_compiled_again():
    from triton.backends.nvidia.compiler import CUDABackend

    def compiled(state, architecture=90, warps=4):
        """And how often ptxas has run by then."""
        fill.device_caches.clear()
        with (
            mock.patch.object(triton_cache, "folder", lambda _: Path(cache, state)),
            compat.compiling_for(architecture),
        ):
            pointer = compat.aligned_pointer(torch.int32)
            return fill.warmup(pointer, Plan(), grid=(1,), num_warps=warps), ptxas.call_count

    variables = {"TRITON_CACHE_MANAGER": "tests.triton_cache:Manager"}
    counted = {"autospec": True, "side_effect": CUDABackend.make_cubin}
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, variables, TRITON_CACHE_DIR=cache),
        mock.patch.object(CUDABackend, "make_cubin", **counted) as ptxas,
    ):
        (first, _), (again, runs) = compiled("before"), compiled("after another edit")
        assert runs == 1 and (again.asm, again.metadata) == (first.asm, first.metadata)
        assert "1234" in first.asm["ptx"] and first.name == "fill"
        assert compiled("before", architecture=89)[1] == 2
        assert compiled("before", warps=2)[1] == 3
        with mock.patch.object(Plan, "number", 5678):
            edited, runs = compiled("after this edit")
        assert runs == 4 and "5678" in edited.asm["ptx"]
