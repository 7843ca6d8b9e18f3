import pytest

import splitaudit
from splitaudit.config import Config
from splitaudit.config_file import load_config


def from_text(tmp_path, text, *overrides):
    (tmp_path / "config.toml").write_bytes(text.encode())
    return load_config(tmp_path / "config.toml", overrides)


def test_every_key_has_a_default(tmp_path):
    assert from_text(tmp_path, "") == Config()


def test_a_file_from_windows_reads_the_same(tmp_path):
    assert from_text(tmp_path, "\ufeff[training]\r\nepochs = 3\r\n") == from_text(tmp_path, "[training]\nepochs = 3\n")


def test_paths_are_relative_to_the_file(tmp_path):
    text = """
    data.source = "a.npz"
    model = {name = "m.py:build", weights = "w"}
    attack = [{name = "gm", data = "cifar100"}]
    """
    config = from_text(tmp_path, text)
    assert (config.data.source, config.model.weights) == (str(tmp_path / "a.npz"), str(tmp_path / "w"))
    assert (config.model.name, config.attack[0].data) == (f"{tmp_path / 'm.py'}:build", "cifar100")


def test_overrides_reach_tables_and_attacks(tmp_path):
    text = 'model.weights = "w"\n[[attack]]\nname = "gm"\n[[attack]]\nname = "gm"\nid = "few"'
    overrides = (
        "training.mode=scratch",
        "model.weights=",
        "attack.few.queries=1_000",
        "attack.0.fit.steps=7",
        "data.std=[0.5]",
    )
    config = from_text(tmp_path, text, *overrides)
    assert (config.training.mode, config.model.weights, config.data.std) == ("scratch", None, (0.5,))
    assert [(attack.queries, attack.fit.steps == 7) for attack in config.attack] == [(100_000, True), (1000, False)]


def test_the_papers_recipe_yields_to_given_keys_and_survives_a_round_trip():
    attacks = [{"name": "train", "recipe": "paper"}, {"name": "gan", "recipe": "paper", "fit": {"steps": 9}}]
    config = load_config({"attack": attacks})
    train, gan = config.attack
    assert (train.fit.epochs, train.fit.optimizer, train.fit.learning_rate, train.fit.cache) == (300, "sgd", 0.02, 0)
    assert (gan.fit.epochs, gan.fit.steps, gan.diversity) == (None, 9, 50)
    assert Config.model_validate_json(config.model_dump_json()) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[training", "not valid TOML"),
        ("[trainig]\nepochs = 1", r"unknown key trainig \(is it training\?\)"),
        ("training.epochs = true", r"training\.epochs: should be a valid integer"),
        ("training.learning_rate = nan", r"training\.learning_rate"),
        ("training.batch_size = 1", r"training\.batch_size"),
        ('training.mode = "fixed"', r"training\.mode: should be 'frozen', 'finetune' or 'scratch'"),
        ("data.mean = [125.3, 123.0, 113.9]", r"data\.mean\.0"),
        ('[attack]\nname = "gm"', "double brackets"),
        ("[[attack]]\nqueries = 1", r"attack\.0\.name is missing"),
        ('[[attack]]\nname = "steal"', "no attack is called 'steal'"),
        ('[[attack]]\nname = "gm"\nfit.step = 1', r"unknown key attack\.0\.fit\.step"),
        ('[[attack]]\nname = "gm"\nid = "../up"', r"attack\.0\.id"),
        ('[[attack]]\nname = "gm"\n[[attack]]\nname = "gm"', 'two attacks have the id "gm"'),
        ('training.mode = "scratch"\nmodel.weights = "w"', "starts from random weights"),
        ('training.mode = "scratch"\n[[attack]]\nname = "gm"\nstart_epoch = 160', "start_epoch must be below"),
        ("training.epochs = 0", "already trained"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(splitaudit.InputError, match=message):
        from_text(tmp_path, text)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"attack": [{"name": "gm", "queries": 9}]}, r"attack\.gm needs at least 10 queries"),
        ({"attack": [{"name": "craft", "start_epoch": 1}], "training": {"mode": "scratch"}}, "lower its start_epoch"),
        ({"attack": [{"name": "train", "samples": 5000}]}, "the training set has 1440"),
        ({"model": {"server_layers": 5}}, "choose from 1 to 4"),
        ({"data": {"mean": [0.5, 0.5]}}, "the images have 1 channels"),
        ({"data": {"source": "cifar-10"}}, "one of: digits, cifar10, cifar100"),
        ({"compute": {"device": "cuda:99"}}, r"compute\.device"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(config, tmp_path, tables, message):
    with pytest.raises(splitaudit.InputError, match=message):
        splitaudit.prepare(config(**tables), tmp_path / "run")
    assert not (tmp_path / "run").exists()
