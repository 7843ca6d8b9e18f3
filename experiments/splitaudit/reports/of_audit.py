"""The report of an audit."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from splitaudit.audits.results import UNDEFENDED, AuditResults, CutVerdict
from splitaudit.audits.settings import HOLDINGS, AttackerData, AuditSettings
from splitaudit.reports.columns import column_sheets
from splitaudit.reports.of_sweep import sweep_page
from splitaudit.reports.page import BALANCED, Chart, Lines, Page, Sheet, notes_of

LEGEND = (
    "The gain is the share of the victim's lead over an outsider that the best attack takes, in accuracy or in "
    "fidelity, whichever is larger. The outsider has the attacker's data and any public weights, but never joins. "
    "The percentages beside it are fidelities: the highest that any attack reached with no data, other data, or some "
    "of the victim's own training data. The floor is that last attacker with no queries, whom no server can stop."
)


def audit_page(results: AuditResults, folder: Path) -> Page:
    page, settings = sweep_page(results, folder), results.settings
    page.title = f"splitaudit {'quick ' * results.quick}audit: {folder.absolute().name}"
    page.tone = "safe" if results.verdict == "meets the limits" else "unsafe" if results.verdict == "unsafe" else "open"
    page.verdict = list(_verdict(results))
    legend = LEGEND + f" {BALANCED}" * any(each.balanced_fidelity is not None for each in settings)
    columns, all_columns = column_sheets(
        (each.model_dump(include={"server_layers", "defences"}), each.columns) for each in settings
    )
    page.sheets = [Sheet("Settings", [_row(setting, results) for setting in settings], "audit.csv", legend), columns]
    page.exports.append(all_columns)
    page.notes = [
        *(f"{each.name} {_explained(each)}" for each in settings),
        *notes_of(caveat for each in settings for caveat in each.caveats),
    ]
    page.charts = [_gain_by_cut(results), _by_cut(results), _by_queries(results), _trade_off(results)]
    page.pictures = {
        f"{each.name}: MSE {each.inversion_mse:.4f}": folder / each.picture for each in settings if each.picture
    }
    return page


def _verdict(results: AuditResults) -> Iterator[str]:
    deciding, recommended = results.deciding, results.recommended
    decided = f"{deciding.name}, {_explained(deciding)}"
    if results.own is not None:
        yield f"Your setting, {decided}"
    if recommended:
        others = f" These meet them too: {'; '.join(each.name for each in recommended[1:])}." * (len(recommended) > 1)
        yield f"Use {recommended[0].name}. It met your limits against every attack in the suite.{others}"
    elif undecided := [setting.name for setting in results.settings if setting.verdict == "undecided"]:
        yield f"No setting was shown to meet your limits. Not ruled out: {'; '.join(undecided)}."
    else:
        yield "No setting that was tried meets your limits."
    if results.own is None and not recommended:
        yield f"The best setting, {decided}"
    yield f"The limits: {'; '.join(_limits(results.limits, deciding))}."
    if results.quick:
        yield "This was a quick audit. It can show that a cut is unsafe, never that it is safe."
    if not results.complete:
        yield "Some attacks failed to run, which is no sign of safety."


def _limits(limits: AuditSettings, setting: CutVerdict) -> Iterator[str]:
    theft = [f"a gain of at most {limits.max_gain:g}"] * limits.limits_gain
    theft += [] if limits.max_fidelity is None else [f"fidelity of at most {limits.max_fidelity:.1%}"]
    if theft:
        yield f"{' and '.join(theft)} for an attacker with {_holds(limits.attacker, setting)}"
    if limits.limits_inversion:
        mse = (
            f"a third of the mean {setting.noun.removesuffix('s')}'s"
            if limits.min_inversion_mse is None
            else f"{limits.min_inversion_mse:g}"
        )
        ssim = "0.6, or halfway from the mean image's to 1 if that is more"
        ssim = ssim if limits.max_inversion_ssim is None else f"{limits.max_inversion_ssim:g}"
        also = f", and SSIM of at most {ssim}" * (setting.noun == "images")
        yield f"inversion MSE of at least {mse}{also}" + ", and the same share in each column" * bool(setting.columns)
    yield f"at most {100 * limits.max_accuracy_lost:g} points of accuracy lost"


def _holds(holding: AttackerData, setting: CutVerdict) -> str:
    return holding.replace("-", " ").replace("images", setting.noun)


def _explained(setting: CutVerdict) -> str:
    """Its verdict, with the first reasons, or with the controls that a pass rests on."""
    places = ", ".join(f"{each.name} at N={each.server_layers}" for each in setting.controls)
    if setting.reasons:
        return f"is {setting.verdict}: {'; '.join(setting.reasons[:3])}."
    return f"{setting.verdict}." + f" With no defence, the same attacks succeeded: {places}." * bool(places)


def _row(setting: CutVerdict, results: AuditResults) -> dict[str, Any]:
    return {
        "server_layers": setting.server_layers,
        "defences": setting.defences,
        "verdict": setting.verdict,
        "gain": setting.gain,
        "outsider": setting.outsider,
        **{holding.replace("-", "_"): setting.fidelity[holding] for holding in _holdings(results)},
        **setting.model_dump(include={"floor", "inversion_mse", "inversion_ssim", "victim_accuracy"}),
        **setting.model_dump(include={"balanced_fidelity", "victim_balanced_accuracy"}, exclude_none=True),
        "accuracy_lost": setting.cost,
        **setting.model_dump(include={"step_bytes", "client_share"}),
    }


def _holdings(results: AuditResults) -> list[Any]:
    """An attacker with other images is shown only if one was tried."""
    differs = any(each.fidelity["other-images"] != each.fidelity["no-data"] for each in results.settings)
    return [holding for holding in HOLDINGS if holding != "other-images" or results.limits.auxiliary or differs]


def _named(defences: str, name: str) -> str:
    return name if defences == UNDEFENDED else f"{name}, {defences}"


def _defended(setting: CutVerdict) -> str:
    return "no defence" if setting.defences == UNDEFENDED else setting.defences


def _fidelity_limit(results: AuditResults) -> float | None:
    return results.limits.max_fidelity and 100 * results.limits.max_fidelity


def _gain_by_cut(results: AuditResults) -> Chart:
    lines: Lines = defaultdict(list)
    for each in results.settings:
        if each.gain is not None:
            lines[_defended(each)].append((each.server_layers, each.gain, 0))
    return Chart(
        "gain-by-cut", "Gain against the cut", "server layers, N", "gain", lines, None, results.limits.max_gain
    )


def _by_cut(results: AuditResults) -> Chart:
    lines: Lines = defaultdict(list)
    for each in results.settings:
        values = {_holds(holding, each): each.fidelity[holding] for holding in _holdings(results)}
        for name, value in (values | {"no queries": each.floor, "outsider": each.outsider}).items():
            if value is not None:
                lines[_named(each.defences, name)].append((each.server_layers, 100 * value, 0))
    titles = "Fidelity against the cut", "server layers, N", "fidelity, %"
    return Chart("fidelity-by-cut", *titles, lines, y_limit=_fidelity_limit(results))


def _by_queries(results: AuditResults) -> Chart:
    lines: Lines = defaultdict(list)
    for setting in (each for each in results.settings if each.defences == results.settings[0].defences):
        for each in setting.attacks:
            if (each.name, each.holding, each.mode) == ("probe", "no-data", "frozen") and each.role != "own":
                lines[f"N={setting.server_layers}"].append((each.queries, 100 * each.fidelity, 0))
    titles = "Fidelity against queries: Probe-ME with no data", "queries", "fidelity, %"
    return Chart("fidelity-by-queries", *titles, lines, y_limit=_fidelity_limit(results))


def _trade_off(results: AuditResults) -> Chart:
    lines: Lines = defaultdict(list)
    labels, limits = {}, results.limits
    for each in results.settings:
        if each.inversion_mse is not None and (fidelity := each.fidelity[limits.attacker]) is not None:
            place = each.inversion_mse, 100 * fidelity
            lines[_defended(each)].append((*place, 0))
            labels[place] = f"N={each.server_layers}"
    least = [limits.least_mse(each.mean_image.mse) for setting in results.settings for each in setting.inversions]
    titles = "The trade-off: lower right is safer", "inversion MSE", "fidelity, %"
    limit = max(least, default=limits.min_inversion_mse)
    return Chart("trade-off", *titles, lines, limit, _fidelity_limit(results), labels)
