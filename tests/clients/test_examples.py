import re

import pytest
from PIL import Image

from tests.support import KERNEL_PATH, ROOT, run_python


@pytest.mark.exhaustive
@pytest.mark.newest_only
def test_digits():
    pytest.importorskip("sklearn")
    printed = run_python(ROOT / "examples" / "digits.py", "--steps", 15, TRITON_INTERPRET=None)
    assert f"64-64-32-10 (layers 0 to 4): {KERNEL_PATH}" in printed
    plain, fused = map(float, re.findall(r"([\d.]+)% of 360", printed))
    assert plain > 70 and abs(fused - plain) < 1


@pytest.mark.exhaustive
@pytest.mark.newest_only
def test_fit_image(tmp_path):
    out = tmp_path / "fit.png"
    printed = run_python(
        ROOT / "examples" / "fit_image.py", "--steps", 100, "--size", 32, "--out", out
    )
    qualities = re.findall(r"fused +[\d.]+ ms per step, ([\d.]+) dB", printed)
    assert len(qualities) == 2 and min(map(float, qualities)) > 18  # a flat grey scores about 11
    assert float(re.findall(r"grid +[\d.]+ ms per step, ([\d.]+) dB", printed)[0]) > 18
    assert Image.open(out).size == (4 * 27, 32)


@pytest.mark.exhaustive
@pytest.mark.newest_only
def test_burgers(tmp_path):
    out = tmp_path / "burgers.png"
    printed = run_python(ROOT / "examples" / "burgers.py", "--steps", 300, "--out", out)
    fused, unfused = map(float, re.findall(r"relative error ([\d.]+)%", printed))
    assert unfused < 5 and fused == pytest.approx(unfused, rel=0.2)
    assert Image.open(out).size == (1320, 396)


@pytest.mark.exhaustive
@pytest.mark.newest_only
def test_sac():
    pytest.importorskip("stable_baselines3")
    printed = run_python(ROOT / "examples" / "sac.py", "--steps", 110, "--width", 16)
    assert "10 of 10 layers fused" in printed and "after 110 steps" in printed
