"""What compat.py assumes of private names. CI runs it on the oldest and newest versions."""

import pytest
import torch

from fusedmlp.kernels import compat


def test_cuda_builds_have_the_fast_stream_and_device_calls():
    if not torch.version.cuda:
        pytest.skip("a build without CUDA")
    assert compat.current_stream.__name__ == "_cuda_getCurrentRawStream"
    assert compat.current_device.__name__ == "_cuda_getDevice"
    assert "shared_memory_per_block_optin" in dir(torch.cuda._CudaDeviceProperties)


def test_triton_gets_a_cache_when_home_is_read_only(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    (tmp_path / "file").touch()
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path / "file" / "cache")
        compat.use_writable_cache()
        assert triton.runtime.cache.get_cache_manager("ab").put("x", "name").endswith("name")
