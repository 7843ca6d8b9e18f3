"""What a leak at one cut of an undefended model shows about the others.

A client with more layers can run the extra ones itself, and so ask whatever one with fewer could. A server with more
layers can run its first ones, and so see whatever one with fewer could. A defence acts at its own cut, so neither
holds under one.
"""

from collections.abc import Sequence

from splitaudit.audits.results import UNDEFENDED, CutVerdict
from splitaudit.audits.settings import HOLDINGS, AuditSettings
from splitaudit.audits.verdict import is_exposed, is_stolen


def with_implied(settings: Sequence[CutVerdict], limits: AuditSettings) -> list[CutVerdict]:
    plain = [each for each in settings if each.defences == UNDEFENDED]
    found = []
    for setting in settings:
        cut = setting.server_layers
        if setting.defences == UNDEFENDED:
            deeper = [each for each in plain if each.server_layers > cut]
            setting = _with_floor(_with_theft(setting, deeper, limits), deeper)
            shallower = (each for each in plain if each.server_layers < cut)
            setting = _with_exposure(setting, sorted(shallower, key=lambda each: -each.server_layers), limits)
        found.append(setting)
    return found


def _with_theft(setting: CutVerdict, deeper: Sequence[CutVerdict], limits: AuditSettings) -> CutVerdict:
    """The best of their attacks, unless its own have done as well."""
    found = [(each, source) for source in deeper for each in source.attacks if each.decisive and each.mode == "frozen"]
    if not found:
        return setting
    best, source = max(found, key=lambda pair: pair[0].judged_fidelity)
    if is_stolen(setting, limits) and best.fidelity <= (setting.fidelity[limits.attacker] or 0):
        return setting
    holdings = HOLDINGS[HOLDINGS.index(best.holding) :]
    update = {
        "attacks": [*setting.attacks, best.model_copy(update={"measured_at": source.server_layers})],
        "fidelity": setting.fidelity | {key: max(setting.fidelity[key] or 0, best.fidelity) for key in holdings},
        "balanced_fidelity": best.balanced_fidelity and max(setting.balanced_fidelity or 0, best.balanced_fidelity),
    }
    return setting.model_copy(update=update | _shared(setting, source))


def _with_floor(setting: CutVerdict, deeper: Sequence[CutVerdict]) -> CutVerdict:
    """A cut whose fit was stopped early must not look better protected than a deeper one."""
    if setting.floor is None or all(each.effort is None for each in setting.attacks if each.role == "floor"):
        return setting
    floor = max(each.floor or 0 for each in (setting, *deeper))
    return setting.model_copy(update={"floor": floor})


def _with_exposure(setting: CutVerdict, nearest_first: Sequence[CutVerdict], limits: AuditSettings) -> CutVerdict:
    for source in () if is_exposed(setting, limits) else nearest_first:
        finished = [each for each in source.inversions if each.epoch is None]
        if is_exposed(source.model_copy(update={"inversions": finished}), limits):
            carried = [each.model_copy(update={"measured_at": source.server_layers}) for each in finished]
            inversions = [*setting.inversions, *carried]
            update = {
                "inversions": inversions,
                "inversion_mse": min(each.mse for each in inversions),
                "inversion_ssim": max((each.ssim for each in inversions if each.ssim is not None), default=None),
            }
            return setting.model_copy(update=update | _shared(setting, source))
    return setting


def _shared(setting: CutVerdict, source: CutVerdict) -> dict[str, object]:
    """The victim and the outsider are the same at every cut."""
    keys = ("outsider", "victim_accuracy", "victim_balanced_accuracy", "test_images")
    return {key: getattr(source, key) for key in keys if getattr(setting, key) is None}
