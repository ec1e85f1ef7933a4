"""On a GPU that the kernels do not support, the tests run as on a machine without one."""

import os
import subprocess
import sys

import torch

_CAPABILITY = "import torch; print(torch.cuda.get_device_capability()[0])"


def hide_unsupported_gpu():
    """CUDA reads these variables once, so another process has to look at the card."""
    if torch.version.hip or (torch.cuda.device_count() and _generation() < 8):
        os.environ.update(CUDA_VISIBLE_DEVICES="-1", HIP_VISIBLE_DEVICES="-1")


def _generation():
    """0 if PyTorch cannot use the card, as with a driver that is too old."""
    asked = subprocess.run([sys.executable, "-c", _CAPABILITY], capture_output=True, text=True)
    return 0 if asked.returncode else int(asked.stdout.split()[-1])
