import pytest

import splitaudit
from splitaudit.config.loading import ConfigTables, load_config
from splitaudit.config.schema import Config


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
        ('[attack]\nname = "gm"', "double brackets"),
        ("[[attack]]\nqueries = 1", r"attack\.0\.name is missing"),
        ('[[attack]]\nname = "steal"', "no attack is called 'steal'"),
        ('[[attack]]\nname = "gm"\nfit.step = 1', r"unknown key attack\.0\.fit\.step"),
        ('[[attack]]\nname = "gm"\nid = "../up"', r"attack\.0\.id"),
        ('[[attack]]\nname = "gm"\n[[attack]]\nname = "gm"', 'two attacks have the id "gm"'),
        ('training.mode = "scratch"\nmodel.weights = "w"', "starts from random weights"),
        ('training.mode = "scratch"\n[[attack]]\nname = "gm"\nstart_epoch = 160', "start_epoch must be below"),
        ("training.epochs = 0", "already trained"),
        ("training.epochs = 1.5", r"training\.epochs: should be a valid integer"),
        ("training.epochs = inf", r"training\.epochs: should be a valid integer"),
        ("training.clients = 1e4", r"training\.clients: should be less than or equal to 1000"),
        ("compute.threads = 100000", r"compute\.threads: should be less than or equal to 1024"),
        ("audit.querys = 5", r"unknown key audit\.querys \(is it queries\?\)"),
        ("data.source = \u201cdigits\u201d", "curly quotes"),
        ('seed = 1\ndata.source = "digits\u201d\n', "curly quotes"),
        ("data.source = 'digits\u2019", "curly quotes"),
        ("seed\u00a0= 1", "non-breaking"),
        (r'data.source = "images\"', "backslash"),
        (r"model.name = 'C:\models\net.py'", "backslash"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(splitaudit.InputError, match=message):
        from_text(tmp_path, text)


def test_a_whole_float_is_an_integer(tmp_path):
    text = 'seed = {}\ntraining.batch_size = {}\n[[attack]]\nname = "probe"\nqueries = {}'
    floats = from_text(tmp_path, text.format("0.0", "64.0", "1e5"), "attack.probe.samples=2.5e2")
    integers = from_text(tmp_path, text.format(0, 64, 100_000), "attack.probe.samples=250")
    assert floats.model_dump_json() == integers.model_dump_json()


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (r'"C:\Users\me\d.npz"', "backslash"),
        (r'"data\new\test.npz"', "backslash"),
        (r'"data\\d.npz"', "backslash"),
        (r"'data\d.npz'", "backslash"),
        (r"data\d.npz", "backslash"),
        ('"~no-such-user/d.npz"', r"Write ~/no-such-user/d\.npz"),
        ("\u201cd.npz\u201d", "curly quotes"),
    ],
)
@pytest.mark.parametrize("key", ["data.source", "model.weights", "model.public_weights", "audit.auxiliary"])
def test_a_mistyped_path_is_explained_in_a_file_and_in_an_override(tmp_path, key, path, message):
    for text, *overrides in ([f"{key} = {path}"], ["", f"{key}={path}"]):
        with pytest.raises(splitaudit.InputError, match=message):
            from_text(tmp_path, text, *overrides)


def test_odd_names_that_exist_and_the_home_folder_work(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "a\\b").touch()
    config = from_text(tmp_path, "data.source = 'a\\b'\nmodel = {weights = './~w', public_weights = '~/p'}")
    found = config.data.source, config.model.weights, config.model.public_weights
    assert found == tuple(str(tmp_path / name) for name in ("a\\b", "~w", "home/p"))


def test_a_data_sets_name_may_have_capitals_unless_a_folder_has_that_name(tmp_path):
    assert from_text(tmp_path, 'data.source = "MNIST"').data.source == "mnist"
    (tmp_path / "MNIST").mkdir()
    assert from_text(tmp_path, 'data.source = "MNIST"').data.source == str(tmp_path / "MNIST")


@pytest.mark.parametrize("word", ["none", "None", "NONE"])
def test_none_may_be_written_in_any_case(word):
    tables = ConfigTables.read({"audit": {"auxiliary": word}}, [f"model.public_weights={word}"])
    assert (tables.audit().auxiliary, tables.config().model.public_weights) == (None, "none")


def test_statistics_of_pixels_from_0_to_255_are_refused(tmp_path):
    with pytest.raises(splitaudit.InputError, match=r"data\.mean has 125\.3, .* divide it by 255"):
        splitaudit.prepare({"data": {"mean": [125.3, 123.0, 113.9]}}, tmp_path / "run")
