"""Each defence does what it says to a batch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import splitaudit
from splitaudit_core.data.images.format import ImageFormat
from splitaudit_core.defences.answers import GradientClipping, GradientNoise, GradientQuantisation
from splitaudit_core.defences.contrast import ContrastNormalisation
from splitaudit_core.defences.decoy import Decoy
from splitaudit_core.defences.guard import Guard
from splitaudit_core.defences.parts import ClientSetup
from splitaudit_core.defences.penalties import DistanceCorrelation
from splitaudit_core.defences.perturbations import Dropout, LaplaceNoise, TopK
from splitaudit_core.defences.ressfl import Bottleneck, Ressfl
from splitaudit_core.runtime.compute import Compute
from splitaudit_core.settings import ComputeSettings

GRADIENT = torch.randn(64, 8, 6, 6, generator=torch.Generator().manual_seed(7)) * torch.linspace(0.1, 1, 64).view(
    -1, 1, 1, 1
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def spoil(defence, activations):
    return defence.layers(activations.shape[1:])[0].eval()(activations)


def test_noise_is_in_proportion_to_the_gradient():
    assert (GradientNoise(scale=3).answer(GRADIENT) - GRADIENT).std() == pytest.approx(
        3 * float(GRADIENT.std()), rel=0.03
    )


def test_clipping_shortens_only_long_rows():
    before, after = GRADIENT.flatten(1), GradientClipping(norm=5).answer(GRADIENT).flatten(1)
    torch.testing.assert_close(after.norm(dim=1), before.norm(dim=1).clamp(max=5))
    torch.testing.assert_close(torch.cosine_similarity(before, after), torch.ones(64))


@given(st.integers(1, 6))
def test_quantisation_has_its_levels_and_no_bias(bits):
    answer = GradientQuantisation(bits=bits).answer(GRADIENT)
    assert len(answer.unique()) <= 2**bits
    assert (answer * GRADIENT).sum() / GRADIENT.square().sum() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("defence", [GradientNoise(), GradientClipping(), GradientQuantisation()])
def test_a_zero_gradient_stays_zero(defence):
    assert defence.answer(torch.zeros(2, 3)).abs().max() < 1e-20


def test_perturbations_act_in_eval_mode_at_their_stated_strength():
    assert (spoil(LaplaceNoise(scale=0.1), GRADIENT) - GRADIENT).abs().mean() == pytest.approx(0.1, rel=0.03)
    dropped, pruned = spoil(Dropout(share=0.25), GRADIENT), spoil(TopK(share=0.6), GRADIENT)
    assert [float((each == 0).float().mean()) for each in (dropped, pruned)] == pytest.approx([0.25, 0.6], abs=0.01)
    assert torch.equal(dropped[dropped != 0], GRADIENT[dropped != 0])
    assert GRADIENT[pruned == 0].abs().max() <= pruned[pruned != 0].abs().min()


def test_distance_correlation_is_one_for_a_scaled_copy_and_lower_for_unrelated_rows():
    pixels, penalty = torch.rand(200, 1, 1, 2), DistanceCorrelation(strength=1).penalty
    assert penalty(None, pixels, 7 * pixels) == pytest.approx(1, abs=1e-3)
    assert penalty(None, pixels, torch.rand(200, 2)) < 0.25


@pytest.mark.parametrize(("shape", "stride"), [((6, 8, 8), 1), ((6, 7, 8), 2), ((20,), 1), ((5, 20), 1)])
def test_a_bottleneck_gives_the_server_its_shape_back(shape, stride):
    narrow, widen = Bottleneck(channels=2, stride=stride).layers_for(shape, ImageFormat(shape=(3, 32, 32)))
    assert (sent := narrow(torch.rand(3, *shape))).numel() < torch.rand(3, *shape).numel() / 2
    assert widen(sent).shape[1:] == shape


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"defence": [{"name": "l2"}]}, r"defence\.0\.name: no defence is called 'l2'"),
        ({"defence": [{"name": "l1", "strenght": 1}]}, r"unknown key defence\.0\.strenght \(is it strength\?\)"),
        ({"defence": [{"name": "l1"}, {"name": "l1"}]}, "listed twice"),
        ({"defence": {"name": "l1"}}, r"write \[\[defence\]\]"),
        ({"defence": [{"name": "l1"}], "training": {"epochs": 0}}, "takes effect through training"),
        ({"defence": [{"name": "query-budget", "queries": 959}]}, "an honest client's schedule takes 960"),
        ({"defence": [{"name": "bottleneck", "stride": 2}], "model": {"server_layers": 1}}, "needs feature maps"),
    ],
)
def test_a_defence_that_cannot_work_is_refused(config, tmp_path, tables, message):
    with pytest.raises(splitaudit.InputError, match=message):
        splitaudit.prepare(config(**tables), tmp_path / "run")


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 8, 12), (3, 96, 64)])
def test_contrast_normalisation_forgets_brightness_and_contrast_however_pixels_are_scaled(shape):
    pixels, outputs = 0.2 + 0.6 * torch.rand(4, *shape), []
    for mean, std in ((0.0, 1.0), (0.5, 0.25), (0.0, 1 / 255)):
        modality = ImageFormat(shape=shape, mean=(mean,) * shape[0], std=(std,) * shape[0])
        layer = ContrastNormalisation().input_layer(modality)
        outputs += [
            std * layer(modality.from_values(each))
            for each in (pixels, 0.7 * pixels + 0.3 * torch.rand(shape[0], 1, 1))
        ]
    for each in outputs:
        torch.testing.assert_close(each, outputs[0], atol=0.02, rtol=0.02)
    assert outputs[0].std() == pytest.approx(0.25, rel=0.1)


@pytest.mark.parametrize(
    ("shape", "features"), [((6, 8, 8), 96), ((6, 2, 9), 48), ((7, 7, 24), 384), ((20,), 20), ((17, 12), 48)]
)
def test_a_decoy_is_linear_in_the_averages_of_any_activations(shape, features):
    head = Decoy().decoy_for(shape, ImageFormat(shape=(3, 32, 32)), 10).eval()
    first, second = torch.randn(2, 3, *shape)
    assert head[-1].in_features == features
    torch.testing.assert_close(head(first.lerp(second, 3)), head(first).lerp(head(second), 3), atol=1e-5, rtol=0)


def test_a_wide_decoy_starts_with_milder_gradients():
    def slope(channels):
        head = Decoy().decoy_for((channels, 4, 4), ImageFormat(shape=(3, 32, 32)), 10).eval()
        return torch.autograd.functional.jacobian(head, torch.zeros(1, channels, 4, 4)).norm()

    assert slope(256) < slope(64) / 3


def test_the_guard_is_strict_by_default_only_where_labels_are_even():
    assert [Guard().tolerance_at(skew) for skew in (0.04, 0.11, 0.3)] == pytest.approx([3, 4, 5])
    assert [Guard(tolerance=4).tolerance_at(skew) for skew in (0.04, 0.3)] == [4, 4]
    assert Guard().screening.margins_at(0.3) == Guard(tolerance=5).screening.margins_at(0)


def test_ressfls_proxy_can_keep_to_some_rows_of_each_batch():
    modality = ImageFormat(shape=(3, 16, 16))
    setup = ClientSetup(torch.nn.Identity(), modality, (4, 4, 4), Compute(ComputeSettings()), learns=True)
    activations = torch.randn(8, 4, 4, 4, requires_grad=True)
    part = Ressfl(rows=2).model_copy(update={"threshold": -1}).client_part(setup)
    sent, penalty = part.protect(torch.rand(8, 3, 16, 16), activations, 0)
    (gradient,) = torch.autograd.grad(penalty, activations)
    assert (sent is activations, gradient.flatten(1).any(1).tolist()) == (True, [True] * 2 + [False] * 6)
