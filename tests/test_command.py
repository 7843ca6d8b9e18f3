"""What the command says before it does any work, and when the machine cannot do it."""

import subprocess
import sys

import pytest

from support import command


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_help_has_no_markup_escapes():
    shown = command("run", "--help").stdout
    assert "[required]" in shown
    assert "\\" not in shown


def test_windows_is_told_what_is_needed():
    assert "needs Linux or macOS" in python("import sys; sys.platform = 'win32'; import splitaudit").stderr


@pytest.mark.parametrize("allocation", ["bytes(2**60)", "__import__('torch').empty(2**58)"])
def test_a_failed_allocation_is_a_message(allocation):
    done = python(f"from splitaudit import cli; cli.app = lambda prog_name: {allocation}; cli.main()")
    assert done.returncode == 1
    assert done.stderr.startswith("error: this command needs more memory")
