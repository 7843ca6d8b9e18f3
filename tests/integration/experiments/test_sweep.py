import json

import pytest
from safetensors.torch import load_file

import splitaudit
from support import command, identical, read_csv, write_config

GAN = {"name": "gan", "queries": 320, "fit": {"steps": 10, "cache": 100}}
ONE_CLIENT = {"clients": 1, "epochs": 2}


def sessions(out):
    lines = [line for path in out.rglob("server/metrics.jsonl") for line in path.read_text().splitlines()]
    return [json.loads(line)["session"].partition("@")[0] for line in lines]


def test_cuts_share_one_victim_and_finished_work_is_skipped(config, tmp_path):
    sweep = {"train_at": 3, "grid": {"model.server_layers": [2, 3], "attack.train.queries": [1, 2]}}
    settings = config(training=ONE_CLIENT, attack=[{"name": "train", "fit": {"steps": 30}}], sweep=sweep)
    out = tmp_path / "sweep"
    done = command("sweep", write_config(tmp_path / "sweep.toml", settings), "--out", out)
    assert done.returncode == 0, done.stderr
    assert "Fidelity" in done.stdout

    rows = read_csv(out / "summary.csv")
    assert [(row["model.server_layers"], row["seeds"]) for row in rows] == [("2", "1")] * 2 + [("3", "1")] * 2
    assert len({row["victim_accuracy_mean"] for row in rows}) == 1
    assert sessions(out) == ["training"] * 2
    assert (out / "charts" / "fidelity-by-model.server_layers.png").read_bytes().startswith(b"\x89PNG")
    assert "Computed on the CPU." in (out / "report.html").read_text()
    written = {path: path.stat().st_mtime_ns for path in out.rglob("surrogate.safetensors")}
    assert len(written) == 2, "Train-ME sends no queries, so its two budgets are one attack"

    assert splitaudit.sweep(settings, out, progress=False).complete
    assert written == {path: path.stat().st_mtime_ns for path in out.rglob("surrogate.safetensors")}


@pytest.mark.slow
def test_an_added_live_attack_shares_the_earlier_epochs_and_equals_a_plain_run(config, tmp_path):
    settings = config(training=ONE_CLIENT | {"mode": "scratch"}, attack=[GAN | {"start_epoch": 1}])
    out = tmp_path / "sweep"
    splitaudit.sweep(settings | {"sweep": {"grid": {"attack.gan.queries": [64]}}}, out, progress=False)
    results = splitaudit.sweep(settings | {"sweep": {"grid": {"attack.gan.queries": [64, 320]}}}, out, progress=False)
    assert sorted(sessions(out)) == ["training"] * 2 + ["training with gan"] * 2
    assert [outcome.queries for outcome in results.outcomes] == [64, 320]

    splitaudit.run(settings, tmp_path / "plain", progress=False)
    (surrogate,) = (out / results.outcomes[1].run).glob("*/surrogate.safetensors")
    assert identical(surrogate, tmp_path / "plain" / "attacker-gan" / "surrogate.safetensors")


def test_a_case_can_start_from_another_cases_victim(config, tmp_path):
    cases = {"first": {}, "second": {"after": "first", "training.client_learning_rate": 0}, "left out": {"seed": 1}}
    settings = config(training=ONE_CLIENT, sweep={"cases": cases, "only": ["second"]})
    results = splitaudit.sweep(settings, tmp_path, progress=False)
    assert [outcome.point for outcome in results.outcomes] == [{"case": "first"}, {"case": "second"}]
    first, second = (load_file(tmp_path / outcome.run / "victim.safetensors") for outcome in results.outcomes)
    assert first["0.0.weight"].equal(second["0.0.weight"])
    assert not first["4.weight"].equal(second["4.weight"])


def test_a_cell_that_diverges_fails_alone(config, tmp_path):
    sweep = {"grid": {"training": {"learning_rate": [1e8, 0.05]}}}
    results = splitaudit.sweep(config(training=ONE_CLIENT | {"mode": "scratch"}, sweep=sweep), tmp_path, progress=False)
    assert [(row.seeds, row.failed) for row in results.rows] == [(0, 1), (1, 0)]
    assert "diverged" in results.outcomes[0].error
    assert not results.complete


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"seed": [1]}, r"unknown key sweep\.seed \(is it seeds\?\)"),
        ({"seeds": [1, 1]}, "a seed twice"),
        ({"grid": {"seed": [1]}}, r"as sweep\.seeds"),
        ({"grid": {"training.epochs": 3}}, "must be a list"),
        ({"grid": {"training.epochs": [3, 3]}}, "a value twice"),
        ({"grid": {"training.epoch": [3]}}, r"unknown key training\.epoch"),
        ({"grid": {"attack.gm.queries": [3]}}, "no entry has the id"),
        ({"grid": {"model.server_layers": [2, 9]}}, "choose from 1 to 4"),
        ({"cases": {"a": {"training.epoch": 3}}}, r"unknown key training\.epoch"),
        ({"cases": {"a": {"after": "b"}}}, 'no case "b"'),
        ({"cases": {"a": {"after": "a"}}}, "come after no other"),
        ({"train_at": 9}, "choose from 1 to 4"),
        ({"seeds": list(range(200)), "grid": {"training.epochs": list(range(200))}}, "the limit is 10,000"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_runs(config, tmp_path, sweep, message):
    with pytest.raises(splitaudit.InputError, match=message):
        splitaudit.sweep(config(sweep=sweep), tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


def test_run_and_sweep_do_not_take_each_others_files(config, tmp_path):
    with pytest.raises(splitaudit.InputError, match="splitaudit sweep"):
        splitaudit.run(config(sweep={"seeds": [1, 2]}), tmp_path / "run")
    with pytest.raises(splitaudit.InputError, match="is not a sweep's folder"):
        splitaudit.sweep(config(), splitaudit.prepare(config(), tmp_path / "run"))
