"""Every cut along a model, with how much leaks each way."""

from splitaudit.audits.results import UNDEFENDED, AuditResults, CutVerdict
from splitaudit.audits.settings import AuditSettings
from splitaudit.audits.verdict import exposure, theft
from splitaudit.reports.page import Bar, CutRow

UNMEASURED = "not measured"


def cut_maps(results: AuditResults) -> dict[str, list[CutRow]]:
    """For each choice of defences, the cuts from the model's input to its output."""
    maps: dict[str, list[CutRow]] = {}
    for setting in sorted(results.settings, key=lambda each: (each.defences != UNDEFENDED, -each.server_layers)):
        bars = _stolen(setting, results.limits), _seen(setting, results.limits)
        row = CutRow(f"N={setting.server_layers}", setting.server_starts_at, setting.verdict, *bars)
        maps.setdefault("No defence" if setting.defences == UNDEFENDED else setting.defences, []).append(row)
    return maps


def _stolen(setting: CutVerdict, limits: AuditSettings) -> Bar | str:
    if (fidelity := setting.fidelity_without_gain(limits)) is not None:
        return f"{int(100 * fidelity)}% alike, lead too small to tell"
    if setting.gain is None:
        return UNMEASURED
    return Bar(setting.gain, limits.max_gain, any(theft(setting, limits)), setting.gain_is_bound(limits))


def _seen(setting: CutVerdict, limits: AuditSettings) -> Bar | str:
    """The share of a guess's error that the best inversion removes, in the whole input or in one column."""
    inversions = [each for each in setting.inversions if each.mean_image.mse]
    if not inversions:
        return UNMEASURED
    best = min(inversions, key=lambda each: each.mse / each.mean_image.mse)
    left = min([best.mse / best.mean_image.mse, *(column.share_left for column in setting.columns)])
    limit = 1 - limits.least_column_share(best.mean_image.mse)
    return Bar(max(0, 1 - left), max(0, limit), any(exposure(setting, limits)), setting.stopped)
