"""Verdicts where one class is common, and where one column of a table leaks."""

import pytest
import torch

from splitaudit.audits.gain import gains
from splitaudit.audits.results import CutVerdict, InversionScore
from splitaudit.audits.settings import AuditSettings
from splitaudit.audits.verdict import judge
from splitaudit.evaluation.results import Likeness, VictimResult
from splitaudit_core.data.column_errors import ColumnError
from splitaudit_core.data.signals.format import SignalFormat
from splitaudit_core.tasks.classification import Classification

TASK = Classification(2)
TRUTH = (torch.arange(4000) < 200).long()
# It finds 90% of the rare class, at the price of as many false alarms as it has finds.
VICTIM = ((torch.arange(4000) >= 20) & (torch.arange(4000) < 380)).long()
COMMON = torch.zeros_like(TRUTH)


def test_naming_the_common_class_is_no_good_copy():
    assert TASK.score(COMMON, VICTIM) == pytest.approx(0.91)
    assert TASK.score(COMMON, VICTIM, balanced=True) == pytest.approx(0.5)
    assert {gain.value for gain in gains(TASK, COMMON, VICTIM, TRUTH, [COMMON])} == {0}


def test_a_copy_that_finds_the_rare_class_has_a_gain_that_plain_figures_miss():
    copy = ((torch.arange(4000) >= 20) & (torch.arange(4000) < 700)).long()
    found = {gain.measure: gain.value for gain in gains(TASK, copy, VICTIM, TRUTH, [COMMON])}
    assert "accuracy" not in found, "the victim has no lead in it"
    assert found["fidelity"] < 0.2 < 0.85 < min(found["balanced accuracy"], found["balanced fidelity"])


def test_even_classes_have_no_balanced_figures():
    truth = torch.arange(1000) % 2
    assert [gain.measure for gain in gains(TASK, truth, truth, truth, [0 * truth])] == ["accuracy", "fidelity"]


@pytest.mark.parametrize(("balanced", "caveats"), [(0.92, 0), (0.5, 1)])
def test_a_victim_of_a_rare_class_is_judged_by_its_balanced_accuracy(balanced, caveats):
    victim = VictimResult(
        accuracy=0.95,
        majority_class=0.95,
        balanced_accuracy=balanced,
        balanced_chance=0.5,
        test_images=4000,
        weights="",
    )
    assert len(list(victim.unlearned("the victim"))) == caveats


def setting_with(*columns, **figures):
    found = {"mse": 0.9, "ssim": None, "mean_image": Likeness(mse=1), "images": 500, "columns": columns}
    inversion = InversionScore(id="decoder", name="decoder", extra=False, epoch=None, **found)
    unmeasured = dict.fromkeys(
        ("floor", "inversion_mse", "inversion_ssim", "victim_accuracy", "accuracy_lost", "picture")
    )
    return CutVerdict(
        noun="rows",
        defences="none",
        server_layers=2,
        inversions=[inversion],
        step_bytes=1,
        client_share=0.5,
        test_images=1000,
        **{"fidelity": {"training-images": None}, **unmeasured, **figures},
    )


@pytest.mark.parametrize(
    ("is_category", "error", "guess_error", "verdict"),
    [
        (True, 0.02, 0.4, "unsafe"),
        (True, 0.3, 0.4, "meets the limits"),
        (True, 0.0, 0.004, "unsafe"),  # It finds the only two rows of a rare value, and names no other.
        (True, 0.004, 0.004, "undecided"),
        (True, 0.0, 0.0, "undecided"),
        (False, 5.0, 10.0, "unsafe"),
        (False, 7.0, 10.0, "meets the limits"),
    ],
)
def test_one_column_can_make_a_setting_unsafe(is_category, error, guess_error, verdict):
    column = ColumnError(name="diagnosis", is_category=is_category, error=error, guess_error=guess_error)
    judged = judge(setting_with(column), AuditSettings(max_gain=1))
    assert judged.verdict == verdict
    assert ('"diagnosis" is rebuilt' in "".join(judged.reasons)) == (verdict == "unsafe")


def test_one_outlier_does_not_hide_a_column_that_leaks():
    incomes = torch.randn(500, generator=torch.Generator().manual_seed(0))
    rebuilt, incomes[0] = incomes.clone(), 100
    column = ColumnError.of_numbers("income", rebuilt, incomes, incomes.mean(), 1000)
    assert column.error > 0.9 * column.guess_error
    (reason,) = judge(setting_with(column), AuditSettings(max_gain=1)).reasons
    assert '"income" is rebuilt (±0 (median)' in reason


@pytest.mark.parametrize("shape", [(4, 32), (32, 4)])
def test_one_channel_can_make_a_setting_unsafe(shape):
    signals = torch.randn(500, *shape, generator=torch.Generator().manual_seed(0))
    rebuilt = signals * (torch.arange(4) == 2).view([size if size == 4 else 1 for size in shape])
    channels = SignalFormat.of(signals).column_errors(rebuilt, signals, signals.mean(0))
    assert [each.share_left < 0.8 for each in channels] == [False, False, True, False]
    (reason,) = judge(setting_with(*channels), AuditSettings(max_gain=1)).reasons
    assert '"channel 3" is rebuilt' in reason


@pytest.mark.parametrize(
    ("plain", "balanced", "verdict"),
    [(0.95, 0.5, "undecided"), (0.95, 0.9, "unsafe"), (0.6, 0.9, "unsafe"), (0.6, 0.5, "meets the limits")],
)
def test_a_limit_on_fidelity_gives_no_credit_for_the_common_class(plain, balanced, verdict):
    setting = setting_with(fidelity={"training-images": plain}, balanced_fidelity=balanced)
    assert judge(setting, AuditSettings(max_gain=1, max_fidelity=0.8)).verdict == verdict
