"""model.public_weights: what reaches the attackers, and what is refused."""

import pytest
from safetensors.torch import load_file, save_file

import models
import splitaudit
from samples import public_file

TRAIN = {"name": "train", "fit": {"steps": 2}}


def test_attackers_get_all_but_a_head_for_other_classes(frozen, tmp_path):
    public = public_file(file := tmp_path / "public.safetensors", 1000)
    attacks = TRAIN, {"name": "naive"}, {"name": "gm", "from_public": False}
    run = splitaudit.prepare(frozen(*attacks, model={"public_weights": str(file)}), tmp_path / "run")
    given = {path.parent.name: load_file(path) for path in run.glob("*/public.safetensors")}
    assert sorted(given) == ["attacker-naive", "attacker-train"]
    assert public.keys() - given["attacker-naive"].keys() == {"4.weight", "4.bias"}
    assert all(value.equal(public[name]) for name, value in given["attacker-train"].items())


@pytest.mark.parametrize(("keys", "public"), [({}, True), ({"public_weights": "none"}, False)])
def test_start_from_is_public_unless_the_user_says_otherwise(config, trained_weights, tmp_path, keys, public):
    settings = config(model={"start_from": str(trained_weights), **keys}, attack=[TRAIN])
    run = splitaudit.prepare(settings, tmp_path / "run")
    assert (run / "attacker-train" / "public.safetensors").exists() == public


def test_the_attack_that_only_uses_them_is_refused_without_them(frozen, tmp_path):
    with pytest.raises(splitaudit.InputError, match=r"attack\.public .* model\.public_weights"):
        splitaudit.prepare(frozen({"name": "public"}), tmp_path / "run")


def test_weights_of_another_model_are_refused(frozen, tmp_path):
    save_file(models.many_classes().state_dict(), file := tmp_path / "other.safetensors")
    with pytest.raises(splitaudit.InputError, match=r"model\.public_weights: .* does not fit the model"):
        splitaudit.prepare(frozen(model={"public_weights": str(file)}), tmp_path / "run")
    assert not (tmp_path / "run").exists()
