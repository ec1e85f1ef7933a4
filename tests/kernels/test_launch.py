"""The launch path of a real GPU, from the module down to a driver that only takes notes.

The interpreter bypasses Triton's compiled launcher, which is where arguments are packed. The test
runs this file as a script, in a process that does not interpret.
"""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support import DEVICE, network, run_python

STREAM = 0x5EA


@pytest.mark.compiles
@pytest.mark.exhaustive
def test_the_driver_gets_each_kernels_arguments(tmp_path):
    triton = pytest.importorskip("triton")
    if DEVICE == "cuda" or not shutil.which("gcc"):
        pytest.skip("needs gcc, and is for machines on which no real launch can be tested")
    backend = Path(triton.__file__).parent / "backends" / "nvidia"
    fake = Path(__file__).with_name("fake_driver.c")
    # Whatever else Triton links against just succeeds.
    names = set(
        re.findall(
            r"\bcu[A-Z]\w+(?=\()", "".join(each.read_text() for each in backend.glob("driver.*"))
        )
    )
    others = names - set(re.findall(r"\bcu[A-Z]\w+", fake.read_text()))
    (tmp_path / "others.c").write_text(
        "".join(f"int {name}() {{ return 0; }}\n" for name in others)
    )
    library = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(
        ["gcc", *library, "-I", backend / "include", fake, tmp_path / "others.c"], check=True
    )
    printed = run_python(
        __file__,
        TRITON_INTERPRET=None,
        TRITON_LIBCUDA_PATH=tmp_path,
        LD_LIBRARY_PATH=tmp_path,
        TRITON_CACHE_DIR=tmp_path / "cache",
    )
    assert set(printed.split()) == {
        f"{name}_kernel"
        for name in (
            "table",
            "forward",
            "output_gradient",
            "backward",
            "weight_gradient",
            "derivative",
        )
    }


def flattened(value):
    return [x for each in value for x in flattened(each)] if isinstance(value, tuple) else [value]


def main():
    from triton.backends.nvidia.driver import CudaDriver
    from triton.runtime import driver

    import fusedmlp
    from bench.tuning import launch_left_out
    from fusedmlp.kernels.launch import Launch

    triton_driver = CudaDriver()
    triton_driver.get_current_device = lambda: 0
    triton_driver.get_current_stream = lambda device: 0
    triton_driver.get_device_capability = lambda device: (9, 0)
    driver.set_active(triton_driver)
    library = ctypes.CDLL("libcuda.so.1")
    last_launch = (ctypes.c_uint64 * 518).in_dll(library, "last_launch")
    load, call = Launch.load, Launch.__call__

    def checked(self, x, y, z, stream, *arguments):
        flat = flattened(arguments)
        compiled = self.compile()
        widths = re.findall(
            r"\.param \.\w(\d+)", compiled.asm["ptx"].split(".entry")[1].split(")")[0]
        )
        assert widths == ["64"] * (len(flat) + 2)  # Triton adds two pointers to scratch space
        ctypes.c_int.in_dll(library, "expected_arguments").value = len(flat)
        call(self, x, y, z, STREAM, *arguments)
        head = [x, y, z, 32 * self.warps, compiled.metadata.shared, STREAM]
        assert last_launch[: 6 + len(flat)] == head + flat
        print(self.kernel.__name__)

    Launch.load = lambda self, device: load(self, type(device)(**{**vars(device), "kind": "gpu"}))
    Launch.__call__ = checked
    model = fusedmlp.fuse(network((130, *[16] * 6, 3), last=nn.Sigmoid, dtype=torch.half))
    x = torch.ones(1, 130, dtype=torch.half)  # Triton would treat a row count of 1 as a constant
    with launch_left_out():
        model(x).sum().backward()
        with torch.no_grad():
            model(x), model(x)
        small = fusedmlp.fuse(network((2, 16, 1), nn.Tanh, dtype=torch.half))
        x = torch.ones(1, 2, dtype=torch.half, requires_grad=True)
        torch.autograd.grad(small(x).sum(), x, create_graph=True)


if __name__ == "__main__":
    main()
