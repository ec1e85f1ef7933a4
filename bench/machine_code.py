"""Print the table of docs/kernels.md: `python -m bench.machine_code [ARCHITECTURE]`.

It needs no GPU. Compile times mean something only with an empty TRITON_CACHE_DIR.
"""

import argparse

import torch

from fusedmlp.kernels import devices
from fusedmlp.kernels.chain import uniform_call
from fusedmlp.kernels.compiling import compilers, machine_code_of
from fusedmlp.kernels.configurations import candidates
from fusedmlp.shapes import parse_shape

_HALF = ("32-32x16-4", "32-64x16-4", "32-96x8-4", "32-128x8-4", "63-256x8-4", "2-4999-1")
_FULL = ("32-64x16-4", "32-128x8-4")
_HEAD = ("Chain", "Kernel", "Tiling", "Loop", "Shared stores", "Registers", "Spilled", "Shared")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("architecture", nargs="?", type=int, default=90, choices=devices.SHARED_KB)
    device = devices.absent(parser.parse_args().architecture)
    print("|", " | ".join(_HEAD), "|\n" + "|---" * len(_HEAD) + "|")
    slowest = 0.0
    cases = [(each, torch.float16) for each in _HALF] + [(each, torch.float32) for each in _FULL]
    with compilers(1) as pool:
        for text, dtype in cases:
            shape = parse_shape(text)
            for training in (False, True):
                call = uniform_call(shape.sizes, dtype, training=training)
                first = candidates(call, device, few_rows=False)[0]
                codes = pool.submit(machine_code_of, call, first, device.architecture).result()
                slowest = max(slowest, sum(code.seconds for code in codes))
                code, tiling = codes[training], first.backward or first.forward
                row = (
                    f"{shape} {'tf32x3' if first.split_fp32 else 'fp16'}",
                    code.kernel.removesuffix("_kernel"),
                    tiling,
                    code.loop_instructions,
                    code.loop_shared_stores,
                    code.registers,
                    f"{code.spilled} B",
                    f"{code.shared // 1024} KB",
                )
                print("|", " | ".join(map(str, row)), "|", flush=True)
    print(f"\nThe slowest configuration took {slowest:.1f} s to compile, with all its kernels.")


if __name__ == "__main__":
    main()
