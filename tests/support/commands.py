"""The command line, run in this process."""

import sys

import pytest

from tl_circuits import cli


def run_cli(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["tl-circuits", *map(str, arguments)])
    monkeypatch.setattr("warnings.formatwarning", sys.modules["warnings"].formatwarning)
    with pytest.raises(SystemExit) as exit:
        cli.main()
    return exit.value.code, *capsys.readouterr()
