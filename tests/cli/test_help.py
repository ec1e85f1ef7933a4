import re

import pytest

from fusedmlp.cli.app import COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_no_programmers_notation(cli, command):
    outcome = cli(command, "--help")
    assert outcome.status == 0
    assert "--json" in outcome.out
    assert not re.search(r"\[default|<\w+( range)?>|x>=", outcome.out)


def test_help_states_defaults(cli):
    assert "Default: 20k." in cli("bench", "--help").out
    assert "Default: 16." in cli("shapes", "--help").out
    assert "Default: --bias." in cli("count", "--help").out
