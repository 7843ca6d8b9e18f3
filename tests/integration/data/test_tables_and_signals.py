"""Every attack, defence and inversion on tables and signals, over gRPC."""

import csv

import numpy as np
import pytest
import torch
from torch import nn

import splitaudit
from samples import FORMULA, customers, tones
from support import NO_TRIALS, identical, train_in_threads

SHORT = {"fit": {"steps": 100, "cache": 1000}}
OWN_MODEL = """
from torch import nn


def build(inputs, classes):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, classes))
"""
FOR_IMAGES = """
from splitaudit import Attack


class Looks(Attack):
    takes_images = True

    def run(self, bench):
        pass
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, (signals, labels) = tmp_path_factory.mktemp("sources"), tones()
    (folder / "rows.csv").write_text("\n".join(map(",".join, customers())))
    np.savez(folder / "tones.npz", x=signals, y=labels)
    return {"table": (folder / "rows.csv", "mlp"), "signals": (folder / "tones.npz", "cnn1d")}


@pytest.fixture
def config(sources):
    def make(kind, **tables):
        source, model = sources[kind]
        usual = {
            "data": {"source": str(source)},
            "model": {"name": model, "width": 0.5},
            "training": {"clients": 2, "epochs": 4, "batch_size": 64},
            "compute": {"device": "cpu", "precision": "float32", "threads": 1},
            "assessment": NO_TRIALS | {"invert_training": False},
        }
        return usual | {name: usual[name] | each if name in usual else each for name, each in tables.items()}

    return make


@pytest.mark.parametrize("kind", ["table", pytest.param("signals", marks=pytest.mark.slow)])
def test_every_attack_and_inversion_works(kind, config, sources, tmp_path):
    asking = ("probe", "adaptive", "craft", "gan", "gm", "softtrain", "emgan", "copycat", "knockoff", "dfme")
    attacks = [{"name": name, "queries": 4000, **SHORT} for name in asking]
    attacks += [{"name": "train", **SHORT}, {"name": "naive", **SHORT}]
    attacks += [{"name": "probe", "id": "with-data", "queries": 2000, "data": str(sources[kind][0]), **SHORT}]
    inversions = [{"name": "decoder", "steps": 150}, {"name": "optimisation"}]
    tables = {"server": {"predictions": True}, "transfer": {"images": 100, "fgsm_step": 1.0, "pgd_steps": 2}}
    results = splitaudit.run(config(kind, attack=attacks, inversion=inversions, **tables), tmp_path, progress=False)

    assert results.complete
    assert results.victim.accuracy > 0.93
    copies = {attack.id: attack.balanced_fidelity or attack.fidelity for attack in results.attacks}
    assert min(copies.values()) > 0.7, copies
    assert min(copies["probe"], copies["with-data"]) > 0.97
    assert results.attacks[0].transfer.fgsm > 0.1
    for inversion in results.inversions:
        assert inversion.mse < 0.7 * inversion.mean_image.mse
        assert inversion.ssim is None
    if kind == "signals":
        assert results.victim.balanced_accuracy is None
        assert (tmp_path / results.inversions[0].picture).read_bytes().startswith(b"\x89PNG")
        return
    assert (results.victim.balanced_chance, results.victim.majority_class > 0.65) == (pytest.approx(0.5), True)
    assert [column.name for column in results.inversions[0].columns] == ["age", "pay", "plan", FORMULA]
    assert all(column.error < column.guess_error / 2 for column in results.inversions[0].columns)
    with (tmp_path / "columns.csv").open(encoding="utf-8-sig") as file:
        assert f"'{FORMULA}" in [row["name"] for row in csv.DictReader(file)]
    assert "=1+1&lt;b&gt;" in (tmp_path / "report.html").read_text()


AT_CLIENT = ["l1", "bottleneck", "laplace-noise", "dropout", "top-k", "distance-correlation", "adversarial-noise"]
AT_SERVER = ["gradient-noise", "gradient-clipping", "gradient-quantisation", "query-budget", "guard"]


@pytest.mark.parametrize("kind", ["table", "signals"])
@pytest.mark.parametrize("names", [AT_CLIENT[:3], AT_CLIENT[3:], ["ressfl"], AT_SERVER], ids=lambda names: names[0])
def test_every_defence_works(kind, names, config, tmp_path):
    settings = config(
        kind,
        defence=[
            {"name": name} | ({"warm_up_steps": 10} if name in ("ressfl", "adversarial-noise") else {})
            for name in names
        ],
        attack=[{"name": "adaptive", "queries": 2000, "samples": 100, **SHORT}],
        training={"epochs": 6},
    )
    results = splitaudit.run(settings, tmp_path, progress=False)
    assert results.complete
    assert results.victim.accuracy > 0.85
    assert results.attacks[0].fidelity > 0.8
    assert not results.guard or results.guard.false_alarms == []


@pytest.mark.slow
def test_a_table_is_attacked_while_the_server_learns(config, tmp_path):
    attacks = [{"name": "probe", **SHORT}, {"name": "craft", "steps": 3, "queries": 1000, **SHORT}]
    results = splitaudit.run(config("table", training={"mode": "finetune"}, attack=attacks), tmp_path, progress=False)
    assert [attack.start_epoch is not None and attack.balanced_fidelity > 0.8 for attack in results.attacks] == [
        True
    ] * 2


def test_a_table_as_people_save_it_trains_the_same_victim(config, tmp_path):
    header, *rows = customers()
    lines = [
        " ; ".join([age, pay.replace(".", ","), plan, region, label.upper() if place % 3 else label])
        for place, (age, pay, plan, region, label) in enumerate(rows)
    ]
    text = "\r\n".join(["Customers in March", "", ";".join(header), *lines[:99], "", ";;;;", *lines[99:], ""])
    (messy := tmp_path / "Export (1).CSV").write_bytes(text.encode("utf-8-sig"))
    clean = train_in_threads(config("table"), tmp_path / "clean")
    assert identical(clean, train_in_threads(config("table", data={"source": str(messy)}), tmp_path / "messy"))


def test_a_function_is_told_the_length_of_a_row_and_is_audited(config, tmp_path):
    (tmp_path / "model.py").write_text(OWN_MODEL)
    settings = config("table", model={"name": f"{tmp_path / 'model.py'}:build", "width": 1}, audit={"cuts": [2]})
    (setting,) = splitaudit.audit(settings, tmp_path / "audit", quick=True, progress=False).settings
    assert setting.verdict == "unsafe"
    assert setting.balanced_fidelity > 0.95
    assert "rows are rebuilt" in setting.reasons[-1]
    assert "What the server recovers of each column" in (tmp_path / "audit" / "report.html").read_text()


def test_a_trained_model_gets_its_features_as_they_are(config, tmp_path):
    features = np.random.default_rng(0).normal(size=(600, 6)) * [1, 10, 100, 1, 1, 1] + [0, 50, -900, 0, 0, 0]
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(6, momentum=1), nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3, bias=False))
    labels = model(torch.tensor(features).float()).argmax(1)
    np.savez(tmp_path / "features.npz", x=features, y=labels.numpy())
    tables = {"data": {"source": str(tmp_path / "features.npz")}, "attack": [{"name": "probe", "queries": 300}]}
    settings = config("table", model={"module": model, "width": 1, "server_layers": 1}, **tables)
    results = splitaudit.run(settings, tmp_path / "run", progress=False)
    assert results.victim.accuracy > 0.99
    assert results.attacks[0].fidelity == 1
    assert any("values as they are" in warning for warning in results.warnings)


@pytest.mark.parametrize(
    ("kind", "tables", "message"),
    [
        ("table", {"model": {"name": "vgg11"}}, "vgg11 takes images, and .* holds a table: use mlp"),
        ("signals", {"model": {"name": "resnet20"}}, 'data.kind = "signals"'),
        ("table", {"data": {"augment": ["flip"]}}, "does not apply to rows"),
        ("table", {"data": {"label": "churn"}}, "churn"),
        ("table", {"attack": [{"name": "probe", "data": "digits"}]}, "digits holds images"),
        ("table", {"attack": [{"name": "looks.py:Looks"}]}, "attack.Looks needs images"),
    ],
)
def test_a_pair_that_cannot_work_is_refused_by_name(kind, tables, message, config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "looks.py").write_text(FOR_IMAGES)
    with pytest.raises(splitaudit.InputError, match=message):
        splitaudit.prepare(config(kind, **tables), tmp_path / "run")
    assert not (tmp_path / "run").exists()
