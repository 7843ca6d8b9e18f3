"""What the command says before it starts any party, and when the machine cannot do the work."""

import subprocess
import sys

import pytest

import splitaudit
from support import (
    command,
    write_config,
)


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


def test_cuts_lists_each_cuts_traffic_and_work(config, tmp_path):
    found = splitaudit.cuts(settings := config(model={"server_layers": 99}))
    assert [cut.activation for cut in found] == [(32,), (32,), (32, 4, 4), (16, 4, 4)]
    assert (found[0].server_parameters, found[0].server_macs) == (330, 320)
    assert found[-1].client_macs == 16 * 9 * 8 * 8
    assert (
        len({(cut.client_macs + cut.server_macs, cut.client_parameters + cut.server_parameters) for cut in found}) == 1
    )
    assert "16x4x4" in command("cuts", write_config(tmp_path / "config.toml", settings)).stdout


@pytest.mark.parametrize("name", ["cuts", "run", "prepare", "sweep"])
def test_every_command_refuses_an_unknown_audit_key(config, tmp_path, name):
    with pytest.raises(splitaudit.InputError, match=r"unknown key audit\.budget"):
        getattr(splitaudit, name)(config(audit={"budget": 1}), *([] if name == "cuts" else [tmp_path / "out"]))


def test_bad_input_exits_2_without_a_traceback_or_a_folder(tmp_path):
    (tmp_path / "config.toml").write_text("[training]\nepoch = 3\n")
    done = command("run", tmp_path / "config.toml", "--out", tmp_path / "run")
    assert done.returncode == 2
    assert done.stderr == f"error: {tmp_path / 'config.toml'}: unknown key training.epoch (is it epochs?)\n"
    assert not (tmp_path / "run").exists()


def test_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "splitaudit", "--help"], capture_output=True, text=True
    )
    assert "prepare" in done.stdout
    assert "torch" not in done.stderr
