"""What every command shares: paths as people type them, and names that stay text."""

import pytest

from fusedmlp.files import user_path, write_atomically
from fusedmlp.reports.console import console, visible


def test_a_path_option_gets_the_home_folder(cli, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    assert str(tmp_path / "absent.json") in cli("select", "--profile=~/absent.json").err


def test_a_name_that_is_no_users_is_a_file_name():
    assert user_path("~$budget.xlsx").name == "~$budget.xlsx"


def test_control_characters_are_shown_and_other_scripts_kept(cli, capsys):
    assert visible("速度\x1b[2J\n\u202e é") == r"速度\x1b[2J\n\u202e é"
    console().print("a\x1b[31m\nb")
    assert capsys.readouterr().out == "a\\x1b[31m\nb\n"
    assert r"a\x1b[2J.csv" in cli("probe", "a\x1b[2J.csv").err


def test_a_failed_write_names_its_file_and_leaves_nothing(tmp_path):
    (tmp_path / "plot.png").mkdir()
    with pytest.raises(OSError) as caught:
        write_atomically(tmp_path / "plot.png", b"")
    assert caught.value.filename == str(tmp_path / "plot.png")
    assert [path.name for path in tmp_path.iterdir()] == ["plot.png"]
