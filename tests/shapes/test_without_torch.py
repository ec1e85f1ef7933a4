import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

SCRIPT = """
import sys
from fusedmlp.cli.app import main

for command in (
    ["count", "40-1024-1024-250"],
    ["cut", "40-1024-1024-250", "--to", "50%"],
    ["shapes", "--inputs", "2", "--outputs", "1", "--params", "20k"],
    ["transformer", "gpt2"],
):
    assert main(command) == 0
assert not {"torch", "numpy", "triton", "rich.console"} & sys.modules.keys()
assert main(["count", sys.argv[1]]) == 0
assert "torch" not in sys.modules
"""


def test_the_commands_need_neither_torch_nor_a_unicode_stream(tmp_path, monkeypatch):
    file = tmp_path / "model.safetensors"
    save_file({"größe.weight": torch.zeros(3, 4, dtype=torch.bfloat16)}, file)
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", SCRIPT, file], capture_output=True, cwd=root)
    assert done.returncode == 0, done.stderr.decode()
    assert b"1024 x 1024" in done.stdout
    assert b"Total: 12 parameters" in done.stdout
