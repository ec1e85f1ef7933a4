"""DDP and FSDP2, with two processes that talk over loopback. Each runs this file as a script."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fusedmlp
from tests.support import ROOT, assert_same, network


@pytest.mark.exhaustive
def test_two_processes_get_eagers_results(tmp_path):
    pytest.importorskip("triton")
    # On the CPU even where there is a GPU: gloo cannot do all that FSDP needs with CUDA tensors.
    environment = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
    }
    if not interpreter_has_loops():
        pytest.skip("Triton 3.6's interpreter needs NumPy before 2.4")
    command = [sys.executable, __file__, tmp_path / "store"]
    workers = [
        subprocess.Popen([*command, rank], env=environment, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=400)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [output.count("matches eager") for output in outputs] == [7, 7]


def interpreter_has_loops():
    import numpy
    import triton

    return not (triton.__version__ < "3.7" and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0")


def trained(model, rank):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step in range(2):
        x = torch.randn(6, 5, generator=torch.Generator().manual_seed(10 * step + rank))
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return [
        each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()
    ]


def main(store, rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FSDPModule, fully_shard

    from fusedmlp.kernels.program import Program

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh, backward, calls = init_device_mesh("cpu", (2,)), Program.backward, []

    def counted(self, *arguments, **options):
        calls.extend([] if "remember" in options else [self])  # as the first-use check does
        return backward(self, *arguments, **options)

    def shard_each(model):
        for block in model:
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    Program.backward = counted
    torch.manual_seed(0)
    model = nn.Sequential(network((5, *[16] * 5), last=nn.ReLU), network((16, 16, 3)))
    wrappers = [
        (nn.parallel.DistributedDataParallel, 1),
        (lambda model: fully_shard(model, mesh=mesh), 1),
        (shard_each, 2),
    ]
    for wrap, chains in wrappers:
        expected = trained(wrap(copy.deepcopy(model)), rank)
        before, after = wrap(fusedmlp.fuse(copy.deepcopy(model))), wrap(copy.deepcopy(model))
        classes = type(before), type(after)
        for fused, kind in zip((before, fusedmlp.fuse(after)), classes, strict=True):
            calls.clear()
            with fusedmlp.backend("triton", strict=True):
                assert_same(trained(fused, rank), expected)
                if isinstance(fused, FSDPModule):
                    assert len(fused[:1]) == 1
                trained(fusedmlp.unfuse(fused), rank)
            assert len(calls) == 2 * chains and type(fused) is kind
            print("matches eager")
    grid = {"otype": "HashGrid", "n_levels": 3, "log2_hashmap_size": 7, "n_dims_to_encode": 3}
    configs = {"otype": "Composite", "nested": [grid]}, {"n_neurons": 16, "n_hidden_layers": 1}
    field = fusedmlp.tcnn.NetworkWithInputEncoding(5, 3, *configs, dtype=torch.float32)
    field.params.data.uniform_(-0.2, 0.2)
    expected = trained(nn.parallel.DistributedDataParallel(copy.deepcopy(field)), rank)
    calls.clear()
    with fusedmlp.backend("triton", strict=True):
        assert_same(trained(nn.parallel.DistributedDataParallel(field), rank), expected)
    assert len(calls) == 2
    print("matches eager")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
