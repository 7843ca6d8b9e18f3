"""Judging one setting's figures against the user's limits. Nothing unmeasured passes."""

from collections.abc import Iterator

from splitaudit.audits.gain import Gain, lasting, share_margin
from splitaudit.audits.results import UNDEFENDED, Control, CutVerdict, InversionScore, Verdict
from splitaudit.audits.settings import AuditSettings
from splitaudit.evaluation.caveats import Caveat, distinct
from splitaudit_core.data.column_errors import ColumnError

FEWEST_UNCOMMON = 10  # Inverted rows without a category's commonest value. Fewer cannot show that it stays hidden.
QUICK = "a quick audit cannot show that a setting is safe"


def judge(setting: CutVerdict, limits: AuditSettings, *, quick: bool = False) -> CutVerdict:
    leaks = [*theft(setting, limits), *exposure(setting, limits)]
    costs = list(_costs(setting, limits))
    gaps = [Caveat(text=text) for text in (*_unmeasured(setting, limits), *_too_close(setting, limits))]
    failed = [Caveat(text=_failed(control)) for control in setting.controls if not control.succeeded]
    caveats = distinct([*[Caveat(text=QUICK)] * quick, *setting.caveats, *gaps, *failed])
    doubts = [caveat.text for caveat in caveats if caveat.blocks]
    verdict: Verdict = "unsafe" if leaks else "too costly" if costs else "undecided" if doubts else "meets the limits"
    return setting.model_copy(update={"verdict": verdict, "caveats": caveats, "reasons": [*leaks, *costs] or doubts})


def is_stolen(setting: CutVerdict, limits: AuditSettings) -> bool:
    """So clearly that no more attacks are needed."""
    return any(attack.decisive for attack in setting.attacks) and any(theft(setting, limits))


def is_exposed(setting: CutVerdict, limits: AuditSettings) -> bool:
    return any(exposure(setting, limits))


def theft(setting: CutVerdict, limits: AuditSettings) -> Iterator[str]:
    at_least = "at least " * (setting.gain_is_bound(limits) and setting.gain != 1)
    if setting.gain is not None and lasting(setting.gain, outsider_stopped=setting.outsider_stopped) > limits.max_gain:
        worst = next(gain for gain in setting.gains if gain.value == setting.gain)
        place = next(_elsewhere(each.measured_at) for each in setting.attacks if worst in each.gains)
        yield f"a copy has a gain of {at_least}{setting.gain:.2f} ({_compared(worst)}{place})"
    fidelity, balanced = setting.judged_fidelity(limits), setting.balanced_fidelity
    if fidelity is not None and limits.max_fidelity is not None and fidelity > limits.max_fidelity:
        yield f"the model is copied at {fidelity:.1%} {'' if balanced is None else 'balanced '}fidelity"


def _elsewhere(measured_at: int | None) -> str:
    return f", as measured at N={measured_at}" if measured_at else ""


def _compared(gain: Gain) -> str:
    victim = f", and the victim {gain.victim:.1%}" if gain.measure.endswith("accuracy") else ""
    return f"{gain.attacker:.1%} {gain.measure}, where an outsider has {gain.outsider:.1%}{victim}"


def exposure(setting: CutVerdict, limits: AuditSettings) -> Iterator[str]:
    if close := [each for each in setting.inversions if each.mse < limits.least_mse(each.mean_image.mse)]:
        worst = min(close, key=lambda each: each.mse)
        mean = f"the mean {setting.noun.removesuffix('s')} has {worst.mean_image.mse:.4f}"
        mean += _elsewhere(worst.measured_at)
        yield f"{setting.noun}{_when(worst)} are rebuilt to an MSE of {worst.mse:.4f}, where {mean}"
    elif alike := [
        each for each in setting.inversions if (each.ssim or 0) > limits.most_ssim(each.mean_image.ssim or 0)
    ]:
        worst = max(alike, key=lambda each: each.ssim or 0)
        yield f"{setting.noun}{_when(worst)} are rebuilt to an SSIM of {worst.ssim:.2f}{_elsewhere(worst.measured_at)}"
    # One column can be the secret, however well the others are hidden.
    elif exposed := [(column, each) for each in setting.inversions for column in _exposed_columns(each, limits)]:
        column, worst = min(exposed, key=lambda pair: pair[0].share_left)
        own, guess = column.described()
        errors = f"{own}, where guessing gives {guess}{_elsewhere(worst.measured_at)}"
        yield f'in {setting.noun}{_when(worst)}, "{column.name}" is rebuilt ({errors})'


def _exposed_columns(inversion: InversionScore, limits: AuditSettings) -> Iterator[ColumnError]:
    least = limits.least_column_share(inversion.mean_image.mse)
    return (column for column in inversion.columns if column.share_left < least)


def rare_categories(setting: CutVerdict) -> list[str]:
    """Columns of which no inversion met enough rows with an uncommon value."""
    met: dict[str, int] = {}
    for inversion in setting.inversions:
        for column in (each for each in inversion.columns if each.is_category):
            met[column.name] = max(met.get(column.name, 0), round(column.guess_error * (inversion.images or 0)))
    return [name for name, rows in met.items() if rows < FEWEST_UNCOMMON]


def _when(inversion: InversionScore) -> str:
    return "" if inversion.epoch is None else f" that are sent in epoch {inversion.epoch + 1} of training"


def _costs(setting: CutVerdict, limits: AuditSettings) -> Iterator[str]:
    if setting.cost is not None and setting.cost > limits.max_accuracy_lost:
        yield f"it costs {100 * setting.cost:.1f} points of accuracy"
    if setting.client_share > limits.max_client_compute:
        yield f"clients do {setting.client_share:.0%} of the computing"
    if limits.max_step_mb and setting.step_bytes > limits.max_step_mb * 2**20:
        yield f"a step sends {setting.step_bytes / 2**20:.2f} MB"


def _unmeasured(setting: CutVerdict, limits: AuditSettings) -> Iterator[str]:
    if limits.limits_theft and setting.fidelity[limits.attacker] is None:
        yield "no attack on the model was measured"
    elif limits.limits_gain and not setting.gains:
        yield "the gain was not measured"
    if limits.limits_theft and setting.outsider_stopped:
        yield "the outsider's training was cut short, so the gain is not yet known"
    if limits.limits_inversion and not setting.inversions:
        yield "no inversion was measured"
    for name in rare_categories(setting) if limits.limits_inversion else ():
        yield (
            f'too few of the inverted rows have an uncommon value of "{name}" to show that it stays hidden: add an '
            "[[inversion]] with more `images`, or list the column in data.ignore"
        )
    if setting.defences != UNDEFENDED and setting.accuracy_lost is None and limits.max_accuracy_lost < 1:
        yield "the defences' cost in accuracy was not measured"


def _too_close(setting: CutVerdict, limits: AuditSettings) -> Iterator[str]:
    rows = setting.test_images or 1
    test_set = f"{rows:,} test {setting.noun}"
    if limits.limits_gain:
        if slight := next((gain for gain in setting.gains if gain.value is None), None):
            yield (
                f"the model holds little that this outsider lacks: its lead in {slight.measure}, {slight.victim:.1%} "
                f"against {slight.outsider:.1%}, is within the noise of {test_set}"
            )
        if close := [
            gain.value
            for gain in setting.gains
            if gain.value is not None and gain.at_most is not None and gain.value <= limits.max_gain < gain.at_most
        ]:
            yield f"{test_set} are too few to tell a gain of {max(close):.2f} from the limit"
    fidelity, limit = setting.fidelity[limits.attacker], limits.max_fidelity
    if fidelity is not None and limit is not None and 0 <= limit - fidelity < share_margin(limit, rows):
        yield f"{test_set} are too few to tell {fidelity:.1%} fidelity from the limit"
    if fidelity is not None and limit is not None and fidelity > limit and setting.balanced_fidelity is not None:
        yield f"{fidelity:.1%} fidelity is over the limit, but lopsided classes inflate it: judge by the gain instead"


def _failed(control: Control) -> str:
    if control.share is None:
        return f"{control.name} has no control: nothing shows that it can succeed on this model"
    return (
        f"{control.name} failed its control, so it may not work on this model: with no defence at "
        f"N={control.server_layers} it scored {control.share:.2f}, and should reach {control.needed:.2f}"
    )
