"""The baselines that ask for predictions, and adversarial examples that cross from a surrogate to its victim."""

import json

import pytest
import torch
from grpc import StatusCode
from safetensors.torch import load_file

import models
import splitaudit
from splitaudit.reports.folders import page_of
from splitaudit.reports.terminal import print_page
from support import ACTIVATIONS, PATIENCE, attack_in_threads, connect, refusal, serve_in_thread

ON = {"predictions": True}


def test_the_service_is_absent_by_default(frozen, tmp_path):
    with pytest.raises(splitaudit.InputError, match=r"attack\.knockoff .* server\.predictions = true"):
        splitaudit.prepare(frozen({"name": "knockoff"}), tmp_path / "run")
    server, address = serve_in_thread(run := splitaudit.prepare(frozen({"name": "gan"}), tmp_path / "run"))
    with connect(run / "attacker-gan", address) as attacker:
        attacker.join()()
        assert refusal(attacker.predict(0, ACTIVATIONS))[0] == StatusCode.UNIMPLEMENTED
        attacker.give_up()
    server.result(PATIENCE)
    assert not splitaudit.score(run, progress=False).predictions


def test_predictions_are_the_victims_and_are_metered(frozen, trained_weights, tmp_path):
    run = splitaudit.prepare(frozen({"name": "copycat", "queries": 6}, server=ON), tmp_path / "run")
    server, address = serve_in_thread(run)
    with connect(run / "attacker-copycat", address) as attacker:
        attacker.join()()
        found = attacker.predict(0, ACTIVATIONS)()
        assert refusal(attacker.predict(1, ACTIVATIONS))[0] == StatusCode.RESOURCE_EXHAUSTED
        attacker.give_up()
    server.result(PATIENCE)
    model = models.small().eval()
    model.load_state_dict(load_file(trained_weights))
    torch.testing.assert_close(found, model[2:](ACTIVATIONS).log_softmax(1))


def test_the_baselines_steal_the_model_and_results_say_that_predictions_were_on(frozen, inputs, tmp_path, capsys):
    auxiliary = {"data": str(inputs / "digits.npz"), "queries": 500, "fit": {"steps": 400}}
    attacks = {"name": "copycat", **auxiliary}, {"name": "knockoff", **auxiliary}, {"name": "dfme", "queries": 6000}
    results = attack_in_threads(frozen(*attacks, server=ON, model={"server_layers": 2}), run := tmp_path / "run")
    assert [(each.queries, each.fidelity > 0.75) for each in results.values()] == [(500, True)] * 2 + [(6000, True)]
    assert json.loads((run / "results.json").read_text())["predictions"] is True
    print_page(page_of(run))
    assert "Predictions were switched on" in capsys.readouterr().out


def test_examples_transfer_better_from_a_faithful_surrogate(frozen, tmp_path):
    attacks = {"name": "probe", "queries": 1000}, {"name": "naive", "fit": {"steps": 1}}
    transfer = {"images": 100, "fgsm_step": 0.3, "pgd_step": 0.05, "pgd_steps": 20}
    results = attack_in_threads(frozen(*attacks, transfer=transfer), tmp_path / "run")
    faithful, unrelated = results["probe"].transfer, results["naive"].transfer
    assert faithful.images == 100
    assert faithful.fgsm > unrelated.fgsm + 0.3
    assert faithful.pgd > unrelated.pgd + 0.3
