import re

import pytest
from PIL import Image

from tests.support import KERNEL_PATH, ROOT, run_python


def test_digits():
    pytest.importorskip("sklearn")
    printed = run_python(ROOT / "examples" / "digits.py", TRITON_INTERPRET=None)
    assert f"64-64-32-10 (layers 0 to 4): {KERNEL_PATH}" in printed
    assert "same predictions: 360 of 360" in printed
    assert float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) > 95


def test_fit_image(tmp_path):
    out = tmp_path / "fit.png"
    printed = run_python(
        ROOT / "examples" / "fit_image.py", "--steps", 100, "--size", 32, "--out", out
    )
    qualities = re.findall(r"fused +[\d.]+ ms per step, ([\d.]+) dB", printed)
    assert len(qualities) == 2 and min(map(float, qualities)) > 18  # a flat grey scores about 11
    assert Image.open(out).size == (3 * 27, 32)
