import pytest

from activation_server.commands.parser import build_parser


@pytest.mark.parametrize("command", ["serve", "record", "tokens", "relay", "status", "verify"])
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        build_parser().parse_args([command, "--help"])

    assert capsys.readouterr().out.startswith(f"usage: activation-server {command}")
