import pytest

import splitaudit
from splitaudit.backends.compose import chosen_config
from support import (
    write_config,
)


def test_variables_choose_the_config_clients_and_attacks(tmp_path):
    demo = chosen_config({"CONFIG": "", "CLIENTS": "", "ATTACK": ""}, tmp_path)
    assert (demo.training.clients, demo.attack[0].name) == (3, "probe")
    attacks = [{"name": "gm", "id": "mine", "queries": 70, "data": "other.npz"}, {"name": "gan"}]
    write_config(tmp_path / "own.toml", {"attack": attacks})
    own = chosen_config({"CONFIG": "own.toml", "CLIENTS": "5", "ATTACK": "mine, train"}, tmp_path)
    assert own.training.clients == 5
    assert [(each.id, each.data) for each in own.attack] == [("mine", str(tmp_path / "other.npz")), ("train", None)]
    with pytest.raises(splitaudit.InputError, match="no attack is called 'gun'"):
        chosen_config({"ATTACK": "gun"}, tmp_path)
