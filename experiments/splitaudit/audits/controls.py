"""A low score means something only if the same attack succeeds on this model where it should."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from splitaudit.audits.results import Control, CutVerdict
from splitaudit.audits.settings import AuditSettings

# The share of the victim's lead in fidelity that each must take. Train-ME has no answers to go on.
ATTACKS = {"probe": 0.75, "adaptive": 0.75, "knockoff": 0.75, "distil": 0.75, "train": 0.25}
DECODER, DECODER_SHARE = "decoder", 0.5  # Of the error of guessing the mean, which it must remove.


@dataclass(frozen=True)
class Undefended:
    """What was measured with no defence at one cut."""

    setting: CutVerdict
    exact: bool = True  # Probe-ME was free to read a last layer instead of fitting it.


@dataclass(frozen=True)
class Wanted:
    """A control that has yet to run."""

    cut: int
    names: frozenset[str]
    exact: bool


def controls_of(setting: CutVerdict, undefended: Sequence[Undefended], limits: AuditSettings) -> list[Control]:
    """The best control of each attack that a pass would rest on. One that has not run has no share."""
    found = []
    for name, needed in _needs(setting, limits).items():
        tried = _inversions(setting, undefended) if name == DECODER else _attacks(name, setting, undefended, limits)
        share, cut = max(tried, default=(None, setting.server_layers))
        found.append(Control(name=name, server_layers=cut, share=share, needed=needed))
    return found


def wanted_controls(settings: Sequence[CutVerdict], valid_cuts: Sequence[int]) -> list[Wanted]:
    """Where to run the controls that these settings lack: where each attack is easiest, and still has work to do."""
    names: dict[tuple[int, bool], set[str]] = defaultdict(set)
    for setting in settings:
        easier = [cut for cut in valid_cuts if cut < setting.server_layers] or [setting.server_layers]
        easiest = easier[:2][-1] if easier[0] == 1 else easier[0]
        for control in (each for each in setting.controls if not each.succeeded):
            if control.name == DECODER:
                names[valid_cuts[-1], True].add(DECODER)
            else:
                names[easiest, easiest > 1 or setting.server_layers == 1].add(control.name)
    return [Wanted(cut, frozenset(each), exact) for (cut, exact), each in sorted(names.items())]


def _needs(setting: CutVerdict, limits: AuditSettings) -> dict[str, float]:
    ran = {each.name for each in setting.attacks if each.role != "own" and each.holding == limits.attacker}
    needs = {name: needed for name, needed in ATTACKS.items() if name in ran and limits.limits_theft}
    return needs | ({DECODER: DECODER_SHARE} if limits.limits_inversion else {})


def _attacks(
    name: str, setting: CutVerdict, undefended: Sequence[Undefended], limits: AuditSettings
) -> Iterator[tuple[float, int]]:
    """Fewer layers on the server are easier to steal."""
    for each in (each for each in undefended if each.setting.server_layers <= setting.server_layers):
        cut = each.setting.server_layers
        # Reading a last layer exactly shows nothing of the fit that deeper cuts need.
        if name == "probe" and each.exact and cut == 1 < setting.server_layers:
            continue
        for attack in each.setting.attacks:
            alike = (attack.name, attack.holding) == (name, limits.attacker) and attack.role in ("attack", "floor")
            if (
                alike
                and (attack.mode, attack.effort) == ("frozen", None)
                and (share := attack.fidelity_gain) is not None
            ):
                yield share, cut


def _inversions(setting: CutVerdict, undefended: Sequence[Undefended]) -> Iterator[tuple[float, int]]:
    """More layers on the server leave less between it and the data."""
    for each in (each.setting for each in undefended if each.setting.server_layers >= setting.server_layers):
        for inversion in each.inversions:
            if inversion.name == DECODER and not (inversion.extra or inversion.effort) and inversion.mean_image.mse:
                yield max(0, 1 - inversion.mse / inversion.mean_image.mse), each.server_layers
