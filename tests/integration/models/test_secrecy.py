"""A victim's weights never reach an attacker's folder."""

import torch
from safetensors.torch import load_file, save_file

import splitaudit
from samples import OWN_BLOCKS, PRETRAINED
from splitaudit_core.models.architecture import build_split
from splitaudit_core.parties import AttackerParty
from support import train_in_threads


def test_a_build_function_that_loads_weights_leaks_none_to_the_attacker(config, tmp_path):
    (tmp_path / "model.py").write_text(PRETRAINED)
    (tmp_path / "own_blocks.py").write_text(OWN_BLOCKS)
    settings = config(model={"name": f"{tmp_path / 'model.py'}:build", "server_layers": 2}, training={"epochs": 1})
    trained = train_in_threads(settings, tmp_path / "first")
    secret = {
        name: torch.rand(value.shape) + 2 if value.is_floating_point() else value for name, value in trained.items()
    }
    save_file(secret, tmp_path / "trained.safetensors")

    settings["training"]["epochs"] = 0
    run = splitaudit.prepare(settings | {"seed": 987654321, "attack": [{"name": "craft"}]}, tmp_path / "second")
    for name in ("model.py", "own_blocks.py", "trained.safetensors"):
        (tmp_path / name).unlink()
    folder = run / "attacker-craft"
    held = b"".join(path.read_bytes() for path in folder.iterdir())
    rebuilt = build_split(AttackerParty.read(folder).architecture, folder).whole.state_dict()

    assert sorted(path.name for path in folder.iterdir()) == ["layout.pickle", "party.json", "server.crt"]
    assert b"987654321" not in held
    for name, value in load_file(run / "server" / "initial.safetensors").items():
        assert torch.equal(value, secret[name])
        assert (rebuilt[name] != value).all()
        assert value.dim() == 0 or value.numpy().tobytes()[:16] not in held
