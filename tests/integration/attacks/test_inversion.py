"""The curious server, in whole runs."""

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import splitaudit
from splitaudit_client.batches import EpochBatches
from splitaudit_core.data.stored import LabelledSet
from splitaudit_core.models.architecture import build_split
from splitaudit_core.parties import ClientParty
from support import NO_TRIALS, command, run_in_threads, write_config

DECODER = {"name": "decoder", "level": "L1", "steps": 100}


def test_a_frozen_victims_clients_are_seen_through_a_shallow_cut(frozen, tmp_path):
    inversions = [DECODER, {"name": "optimisation", "steps": 100, "images": 40}]
    settings = frozen(model={"server_layers": 4}, inversion=inversions, compute={"clients_per_process": 3})
    done = command("run", write_config(tmp_path / "run.toml", settings), "--out", run := tmp_path / "run")
    assert done.returncode == 0, done.stderr
    assert "the mean image" in done.stdout
    decoder, optimisation = splitaudit.score(run, progress=False).inversions
    assert (decoder.images, optimisation.images) == (128, 40)
    for each in (decoder, optimisation):
        assert each.mse < each.mean_image.mse / 3
        assert each.ssim > each.mean_image.ssim
    assert Image.open(run / decoder.picture).size == (12 * 68, 2 * 68)
    assert set(load_file(run / "server" / "inversions" / "decoder" / "images.safetensors")) == {"pixels"}


def test_refining_a_decoders_images_sharpens_them(frozen, tmp_path):
    inversions = [DECODER, DECODER | {"id": "refined", "refine_steps": 50}]
    plain, refined = run_in_threads(frozen(inversion=inversions), tmp_path / "run").inversions
    assert (refined.mse < plain.mse / 2, refined.ssim > plain.ssim) == (True, True)


def test_the_server_inverts_what_it_received_at_the_epoch_that_was_asked(config, tmp_path):
    settings = config(model={"name": "small_without_dropout"}, inversion=[DECODER | {"epoch": 1, "images": 64}])
    (result,) = run_in_threads(settings, run := tmp_path / "run").inversions
    assert (result.epoch, result.images) == (1, 64)
    assert result.mse < result.mean_image.mse / 3

    captured, party = load_file(run / "server" / "captures" / "epoch-1.safetensors"), ClientParty.read(run / "client-1")
    client = build_split(party.architecture, run / "client-1").client
    client.load_state_dict({name[7:]: value for name, value in captured.items() if name.startswith("client/")})
    inputs, _ = EpochBatches(party, LabelledSet.read(run / "client-1" / "data.safetensors", "cpu"), 1)[0]
    torch.testing.assert_close(captured["batch/0/1"], client.train()(inputs), atol=1e-4, rtol=0)


def test_the_decoder_learns_from_activations_that_met_the_defence(frozen, tmp_path):
    """One that had seen only clean activations would get a fifth of what it expects."""
    settings = frozen(
        model={"server_layers": 4, "already_defended": True},
        defence=[{"name": "dropout", "share": 0.8}],
        inversion=[DECODER | {"steps": 600}],
        assessment=NO_TRIALS,
    )
    (result,) = run_in_threads(settings, tmp_path / "run").inversions
    assert result.mse < 0.8 * result.mean_image.mse


def test_an_inversion_that_fails_has_no_figures(frozen, tmp_path):
    results = run_in_threads(frozen(inversion=[DECODER | {"steps": 1}]), run := tmp_path / "run")
    assert any("no better than the mean image" in warning for warning in results.warnings)
    (run / "server" / "inversions" / "decoder" / "reconstructions.safetensors").unlink()
    results = splitaudit.score(run, progress=False)
    assert (results.complete, results.inversions[0].mse, results.sharpest) == (False, None, None)


@pytest.mark.parametrize("epoch", [0, 1])
def test_optimisation_keeps_the_contrast_that_batch_statistics_hide(config, tmp_path, epoch):
    inversion = {"name": "optimisation", "epoch": epoch, "steps": 100, "images": 32}
    settings = config(model={"server_layers": 4}, inversion=[inversion], assessment={"invert_training": False})
    (found,) = run_in_threads(settings, tmp_path / "run").inversions
    assert found.mse < found.mean_image.mse / 3
