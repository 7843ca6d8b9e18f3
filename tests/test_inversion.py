"""The curious server: its metrics, its decoders, and whole runs."""

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torchmetrics.functional import image as reference

import splitaudit
from splitaudit_client.batches import EpochBatches
from splitaudit_core.data.images.pixels import ImageSet
from splitaudit_core.data.images.similarity import psnr, ssim
from splitaudit_core.inversion.decoders import Decoder
from splitaudit_core.models.architecture import build_split
from splitaudit_core.parties import ClientParty
from support import NO_TRIALS, command, run_in_threads, write_config

DECODER = {"name": "decoder", "level": "L1", "steps": 100}


def test_the_metrics_agree_with_torchmetrics_on_dim_images():
    generator = torch.Generator().manual_seed(0)
    first = 0.3 * torch.rand(4, 3, 24, 32, generator=generator)  # A guessed range would be 0.3.
    second = (first + 0.05 * torch.randn(first.shape, generator=generator)).clamp(0, 1)
    _, windows = reference.structural_similarity_index_measure(first, second, data_range=1.0, return_full_image=True)
    torch.testing.assert_close(ssim(first, second), windows[..., 5:-5, 5:-5].mean((1, 2, 3)), atol=1e-4, rtol=0)
    expected = reference.peak_signal_noise_ratio(first, second, data_range=1.0, dim=(1, 2, 3), reduction="none")
    torch.testing.assert_close(psnr(first, second), expected)
    assert (float(ssim(first, first).min()), float(psnr(first, first).min())) == pytest.approx((1, 100), abs=1e-4)


@pytest.mark.parametrize("level", ["L0", "L1", "L2", "L3"])
@pytest.mark.parametrize("shape", [(8, 8, 8), (4, 28, 20), (5, 1, 1), (12,), (17, 6), (7, 6), (4, 4, 9)], ids=str)
def test_a_decoder_takes_any_cut_to_pixels(level, shape):
    pixels = Decoder(level, shape, (3, 28, 20))(torch.randn(2, *shape))
    assert pixels.shape == (2, 3, 28, 20)
    assert 0 <= pixels.min() < pixels.max() <= 1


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


def test_the_server_inverts_what_it_received_at_the_epoch_that_was_asked(config, tmp_path):
    settings = config(model={"name": "small_without_dropout"}, inversion=[DECODER | {"epoch": 1, "images": 64}])
    (result,) = run_in_threads(settings, run := tmp_path / "run").inversions
    assert (result.epoch, result.images) == (1, 64)
    assert result.mse < result.mean_image.mse / 3

    captured, party = load_file(run / "server" / "captures" / "epoch-1.safetensors"), ClientParty.read(run / "client-1")
    client = build_split(party.architecture, run / "client-1").client
    client.load_state_dict({name[7:]: value for name, value in captured.items() if name.startswith("client/")})
    inputs, _ = EpochBatches(party, ImageSet(**load_file(run / "client-1" / "data.safetensors")), 1)[0]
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


@pytest.mark.parametrize(
    ("entries", "pretrained", "message"),
    [
        ([{"name": "decoder", "epoch": 2}], False, r"must be below training\.epochs"),
        ([{"name": "decoder", "epoch": 0}], True, "is not trained in this run"),
        ([{"name": "decoder"}, {"name": "decoder", "level": "L0"}], False, "two inversions have the id"),
        ([{"name": "decoder", "level": "L4"}], False, r"inversion\.0\.level"),
    ],
)
def test_an_impossible_inversion_is_refused(config, frozen, tmp_path, entries, pretrained, message):
    with pytest.raises(splitaudit.InputError, match=message):
        splitaudit.prepare((frozen if pretrained else config)(inversion=entries), tmp_path / "run")
