"""The gain, the controls and the verdict, on made-up figures."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from splitaudit.audits.controls import Undefended, Wanted, controls_of, wanted_controls
from splitaudit.audits.entries import in_plain_words
from splitaudit.audits.gain import gains
from splitaudit.audits.implied import with_implied
from splitaudit.audits.results import AttackScore, AuditResults, CutVerdict, InversionScore
from splitaudit.audits.settings import HOLDINGS, AuditSettings
from splitaudit.audits.verdict import judge
from splitaudit.evaluation.caveats import Caveat
from splitaudit.evaluation.results import Likeness
from splitaudit.reports.audit_summary import summary
from splitaudit.reports.cut_map import cut_maps
from splitaudit.reports.of_audit import audit_page
from splitaudit_core.tasks.classification import Classification

LIMITS = AuditSettings()
TASK = Classification(10)


def naming(*runs):
    """Classes for test images whose true class is 0, from pairs of a class and a count."""
    return torch.cat([torch.full((count,), label) for label, count in runs])


def attack(copy=0.45, outsider=0.4, victim=0.9, *, images=10_000, name="probe", role="attack"):
    """Each model is right on the first images. Where they are wrong, no two agree."""
    named = [
        naming((0, round(share * images)), (wrong, images - round(share * images)))
        for wrong, share in enumerate((copy, victim, outsider), 1)
    ]
    found = gains(TASK, named[0], named[1], torch.zeros(images), named[2:])
    return AttackScore(
        id=name,
        name=name,
        role=role,
        holding="training-images",
        mode="frozen",
        queries=1,
        fidelity=found[1].attacker,
        gains=found,
    )


def inversion(mse=0.05, ssim=0.2, *, mean=0.06, mean_ssim=0.1, epoch=None):
    mean_image = Likeness(mse=mean, psnr=0, ssim=mean_ssim)
    return InversionScore(id="d", name="decoder", extra=False, epoch=epoch, mse=mse, ssim=ssim, mean_image=mean_image)


def setting(**changes):
    attacks = changes.pop("attacks", [attack()])
    figures = {
        "defences": "none",
        "server_layers": 5,
        "attacks": attacks,
        "inversions": [inversion()],
        "fidelity": dict.fromkeys(HOLDINGS, max((each.fidelity for each in attacks), default=None)),
        "step_bytes": 2**20,
        "client_share": 0.5,
        "test_images": 10_000,
    }
    unknown = dict.fromkeys(("floor", "inversion_mse", "inversion_ssim", "victim_accuracy", "accuracy_lost", "picture"))
    return CutVerdict(**unknown | figures | changes)


def test_the_gain_is_the_share_of_the_victims_lead():
    on_accuracy, on_fidelity = attack(0.7, 0.4, 0.9).gains
    assert (on_accuracy.value, on_fidelity.value) == pytest.approx((0.3 / 0.5, 0.3 / 0.6))
    assert [each.value for each in attack(0.2, 0.4, 0.9).gains] == [0, 0]


def test_a_copy_as_accurate_as_its_victim_is_unsafe_at_a_low_fidelity():
    truth, victim = naming((0, 1000)), naming((0, 637), (1, 363))
    copy, outsider = naming((0, 635), (2, 234), (1, 131)), naming((0, 500), (3, 400), (1, 100))
    score = attack().model_copy(update={"gains": gains(TASK, copy, victim, truth, [outsider]), "fidelity": 0.766})
    assert score.gains[1].attacker == pytest.approx(0.766)
    assert score.fidelity_gain < 0.5
    assert judge(setting(attacks=[score]), LIMITS).verdict == "unsafe"


@given(st.integers(0, 999))
def test_the_bound_on_the_gain_covers_the_true_one(seed):
    generator, covered = torch.Generator().manual_seed(seed), 0
    for _ in range(40):
        copy, victim, outsider = (torch.rand(3, 300, generator=generator) > torch.tensor([[0.65], [0.9], [0.4]])).long()
        covered += gains(TASK, copy, victim, torch.zeros(300), [outsider])[0].at_most >= 0.5
    assert covered >= 34


@pytest.mark.parametrize(
    ("limits", "changes", "verdict", "reason"),
    [
        ({}, {}, "meets the limits", None),
        ({}, {"caveats": [Caveat(text="a note", blocks=False)]}, "meets the limits", None),
        ({}, {"caveats": [Caveat(text="it may do better")]}, "undecided", "it may do better"),
        ({}, {"attacks": [attack(), attack(0.7)]}, "unsafe", "a gain of 0.60"),
        ({"max_gain": 0.7}, {"attacks": [attack(0.7)]}, "meets the limits", None),
        ({"max_fidelity": 0.42}, {}, "unsafe", "45.0% fidelity"),
        ({"max_fidelity": 0.455}, {}, "undecided", "too few to tell 45.0% fidelity"),
        ({}, {"attacks": [attack(0.62, images=100)]}, "undecided", "too few to tell a gain of 0.44"),
        ({}, {"attacks": [attack(0, 0, 1, images=5)]}, "undecided", "too few"),
        ({}, {"attacks": [attack(0.9, 0.9, 0.9)]}, "undecided", "holds little that this outsider lacks"),
        ({}, {"attacks": []}, "undecided", "no attack on the model was measured"),
        ({}, {"attacks": [attack().model_copy(update={"gains": []})]}, "undecided", "gain was not measured"),
        ({}, {"inversions": []}, "undecided", "no inversion was measured"),
        ({}, {"defences": "noise"}, "undecided", "cost in accuracy was not measured"),
        ({}, {"defences": "noise", "accuracy_drop": 0.001}, "undecided", "cost in accuracy was not measured"),
        ({}, {"defences": "l1", "accuracy_lost": 0.0, "accuracy_drop": 0.2}, "too costly", "20.0 points"),
        ({}, {"accuracy_lost": 0.1}, "too costly", "10.0 points"),
        ({"max_client_compute": 0.1}, {}, "too costly", "50% of the computing"),
        ({"max_step_mb": 0.5}, {}, "too costly", "1.00 MB"),
        ({}, {"inversions": [inversion(ssim=0.9)]}, "unsafe", "SSIM of 0.90"),
        ({}, {"inversions": [inversion(), inversion(0.01, epoch=0)]}, "unsafe", "in epoch 1 of training"),
        ({}, {"inversions": [inversion(0.0005, 0.8, mean=0.0006, mean_ssim=0.78)]}, "meets the limits", None),
        ({}, {"inversions": [inversion(0.0001, mean=0.0006)]}, "unsafe", "MSE of 0.0001"),
        ({"min_inversion_mse": 0.06}, {}, "unsafe", "MSE of 0.0500"),
    ],
)
def test_each_limit_and_each_gap_decides_the_verdict(limits, changes, verdict, reason):
    judged = judge(setting(**changes), AuditSettings(**limits))
    assert judged.verdict == verdict
    assert reason in judged.reasons[0] if reason else judged.reasons == []


def test_a_quick_audit_passes_nothing():
    assert judge(setting(), LIMITS, quick=True).verdict == "undecided"


def controlled(*undefended, cut=5):
    judged = setting(server_layers=cut)
    judged.controls = controls_of(judged, undefended, LIMITS)
    return judge(judged, LIMITS)


def stolen(cut, copy=0.9, **options):
    return Undefended(setting(server_layers=cut, attacks=[attack(copy)]), **options)


SEEN = Undefended(setting(server_layers=8, inversions=[inversion(0.001)]))


@pytest.mark.parametrize(
    ("undefended", "failed"),
    [
        ([stolen(2), SEEN], []),
        ([stolen(1, exact=False), SEEN], []),
        ([stolen(1), SEEN], ["probe"]),
        ([stolen(2, copy=0.7), SEEN], ["probe"]),
        ([stolen(6), SEEN], ["probe"]),
        ([stolen(2)], ["decoder"]),
        ([Undefended(setting(server_layers=2, attacks=[attack(0.9, role="own")])), SEEN], ["probe"]),
    ],
)
def test_a_pass_needs_the_same_attack_to_succeed_where_it_is_easier(undefended, failed):
    judged = controlled(*undefended)
    assert [each.name for each in judged.controls if not each.succeeded] == failed
    assert judged.verdict == ("undecided" if failed else "meets the limits")


def test_missing_controls_run_where_there_is_still_a_fit_to_do():
    def wanted(cut):
        return wanted_controls([controlled(cut=cut)], range(1, 9))

    decoder, probe = Wanted(8, frozenset(["decoder"]), True), frozenset(["probe"])
    assert wanted(5) == [Wanted(2, probe, True), decoder]
    assert wanted(2) == [Wanted(1, probe, False), decoder]
    assert wanted(1) == [Wanted(1, probe, True), decoder]


def test_the_configs_own_setting_decides_or_else_the_best():
    cases = [[attack(0.9)], [], [attack(0.55)], [attack()]]
    settings = [judge(setting(server_layers=cut, attacks=each), LIMITS) for cut, each in enumerate(cases, 1)]

    def results(count, own=None):
        return AuditResults(
            config={}, rows=[], outcomes=[], quick=False, limits=LIMITS, settings=settings[:count], own=own
        )

    assert [each.server_layers for each in results(4).recommended] == [4, 3]
    assert [results(count).fidelity_check for count in (1, 2, 4)] == ["exceeded", "undecided", "met"]
    assert [results(4, own).fidelity_check for own in (0, 1, 2)] == ["exceeded", "undecided", "met"]


def three_cuts(defences="none"):
    """The middle one leaks both ways, and the others have no figures."""
    stolen = attack(0.89).model_copy(update={"decisive": True})
    blank = {"attacks": [], "inversions": [], "defences": defences}
    middle = setting(attacks=[stolen], inversions=[inversion(0.001)], defences=defences)
    return [setting(server_layers=2, **blank), middle, setting(server_layers=8, **blank)]


def test_theft_holds_with_fewer_layers_on_the_server_and_inversion_with_more():
    fewer, _, more = (judge(each, LIMITS) for each in with_implied(three_cuts(), LIMITS))
    assert (fewer.verdict, fewer.inversions, more.verdict, more.attacks) == ("unsafe", [], "unsafe", [])
    assert "as measured at N=5" in fewer.reasons[0]
    assert "as measured at N=5" in more.reasons[0]


def test_a_cut_shows_no_less_theft_than_a_deeper_one():
    weaker, stronger = ([attack(share).model_copy(update={"decisive": True})] for share in (0.8, 0.89))
    own, deeper = with_implied([setting(server_layers=2, attacks=weaker), setting(attacks=stronger)], LIMITS)
    assert own.gain == deeper.gain


@pytest.mark.parametrize(("effort", "shown"), [("brief", 0.7), (None, 0.4)])
def test_a_floor_that_was_stopped_early_is_no_lower_than_a_deeper_cuts(effort, shown):
    floor = attack(name="train", role="floor").model_copy(update={"effort": effort})
    settings = [setting(server_layers=2, attacks=[floor], floor=0.4), setting(floor=0.7)]
    assert [each.floor for each in with_implied(settings, LIMITS)] == [shown, 0.7]


def test_nothing_carries_over_under_a_defence_and_safety_never_does():
    safe = [setting(server_layers=2, attacks=[], inversions=[]), setting()]
    for settings in (three_cuts("guard"), safe):
        assert judge(with_implied(settings, LIMITS)[0], LIMITS).verdict == "undecided"


def test_a_warning_names_its_setting_and_shows_only_where_it_could_change_the_verdict(tmp_path):
    doubt = [Caveat(text=in_plain_words("audit-probe-training-images may do better"))]
    settings = [setting(caveats=doubt), setting(server_layers=2, attacks=[attack(0.89)], caveats=doubt)]
    judged = [judge(each, LIMITS) for each in settings]
    page = audit_page(
        AuditResults(config={}, rows=[], outcomes=[], quick=False, limits=LIMITS, settings=judged, own=1), tmp_path
    )
    assert page.warnings == ["At N=5 with no defence: probe (training images) may do better."]
    what, who, remedy = page.summary
    assert "your model can be copied" in what
    assert who.startswith("Any client")
    assert remedy.startswith("The closest setting is N=5 with no defence")


@pytest.mark.parametrize(("copy", "verdict"), [(0.89, "unsafe"), (0.75, "undecided")])
def test_a_gain_over_an_outsider_that_was_stopped_early_must_be_large(copy, verdict):
    judged = judge(setting(attacks=[attack(copy)], stopped=True, outsider_stopped=True, short_outsider=True), LIMITS)
    assert judged.verdict == verdict
    assert "at least" not in judged.reasons[0]


def test_nothing_passes_before_the_outsider_has_had_its_training():
    assert judge(setting(), LIMITS).verdict == "meets the limits"
    assert judge(setting(outsider_stopped=True), LIMITS).verdict == "undecided"


def test_a_lesser_effort_is_no_control_for_the_full_one():
    short = {"effort": "short"}
    easier = setting(
        attacks=[attack(0.89).model_copy(update=short)], inversions=[inversion(0.001).model_copy(update=short)]
    )
    assert [each.share for each in controls_of(setting(), [Undefended(easier)], LIMITS)] == [None, None]


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ({"attacks": [], "inversions": []}, "nothing was measured.* has yet to play"),
        ({"inversions": []}, "but not yet a server"),
        ({"attacks": [attack(0.75)], "outsider_stopped": True}, "seems to leak more than you allow"),
    ],
)
def test_the_opening_claims_no_more_than_was_measured(figures, words):
    settings = [judge(setting(stopped=True, **figures), LIMITS)]
    fields = {"config": {}, "rows": [], "outcomes": [], "quick": False, "own": 0, "stopped_by": "time"}
    assert re.search(
        f"{words}.*more --time", " ".join(summary(AuditResults(limits=LIMITS, settings=settings, **fields)))
    )


@pytest.mark.parametrize(("mse", "own"), [(0.05, 0), (0.001, 0), (0.001, None)])
def test_the_report_gives_a_close_copy_even_where_an_outsider_is_as_good(mse, own):
    settings = [judge(setting(attacks=[attack(1, 1, 1)], inversions=[inversion(mse)]), LIMITS, quick=True)] * 2
    results = AuditResults(limits=LIMITS, settings=settings, config={}, rows=[], outcomes=[], quick=True, own=own)
    found, _, next_step = summary(results)
    assert "on 100 of 100 test images" in found
    assert re.search("more test images and without --quick|gains little over an outsider", next_step)
    assert "100%" in cut_maps(results)["No defence"][0].stolen


@pytest.mark.parametrize(("copy", "needs"), [(0.9, "no data of its own"), (0.8, "some training images")])
def test_the_opening_names_the_least_that_the_best_copy_needs(copy, needs):
    attacks = [attack(0.9), attack(copy).model_copy(update={"holding": "no-data"})]
    fields = {"config": {}, "rows": [], "outcomes": [], "quick": False, "own": 0}
    assert (
        needs in summary(AuditResults(limits=LIMITS, settings=[judge(setting(attacks=attacks), LIMITS)], **fields))[1]
    )
