"""What compat.py assumes of private names. CI runs it on the oldest and newest versions."""

import pytest
import torch

from fusedmlp.kernels import compat
from fusedmlp.trust.checking import PoisonedOutputs
from tests.support import DEVICE


def test_cuda_builds_have_the_fast_stream_and_device_calls():
    if not torch.version.cuda:
        pytest.skip("a build without CUDA")
    assert compat.current_stream.__name__ == "_cuda_getCurrentRawStream"
    assert compat.current_device.__name__ == "_cuda_getDevice"
    assert "shared_memory_per_block_optin" in dir(torch.cuda._CudaDeviceProperties)


@pytest.mark.parametrize(("sizes", "strides"), [((3, 5), (8, 1)), ((0,), (1,)), ((7,), (0,))])
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("device", [DEVICE, "meta"])
def test_the_quick_allocation_is_pytorchs(sizes, strides, inference, device):
    def facts(x):
        return x.shape, x.stride(), x.dtype, x.device, x.is_inference(), len(x.untyped_storage())

    like = torch.ones(2, device=device)
    with torch.inference_mode(inference):
        expected = like.new_empty_strided(sizes, strides, dtype=torch.half)
        assert facts(compat.empty(like, sizes, strides, torch.half)) == facts(expected)


def test_a_check_can_poison_the_quick_allocation():
    with PoisonedOutputs():
        assert compat.empty(torch.ones(2, device=DEVICE), (9,), (1,), torch.half).isnan().all()


def test_a_part_shares_memory_and_no_version():
    whole = torch.arange(9.0, device=DEVICE)[1:]
    assert compat.part_of(whole, (2, 2), (2, 1), 3).neg_().tolist() == [[-4, -5], [-6, -7]]
    assert whole.tolist() == [1, 2, 3, -4, -5, -6, -7, 8] and whole._version == 0


def test_triton_gets_a_cache_when_home_is_read_only(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    (tmp_path / "file").touch()
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path / "file" / "cache")
        compat.use_writable_cache()
        assert triton.runtime.cache.get_cache_manager("ab").put("x", "name").endswith("name")
