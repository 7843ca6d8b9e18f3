"""The report of an audit."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from splitaudit.audits.suite import PREFIX, UNDEFENDED
from splitaudit.audits.verdict import SMALL_BUDGET, AuditResults, Setting
from splitaudit.reports.of_sweep import sweep_page
from splitaudit.reports.page import Chart, Lines, Page, Sheet
from splitaudit.sweeps.grid import CASE, CUT

HOLDS = {"no-data": "no data", "other-images": "other images", "training-images": "training images"}
LEGEND = (
    "Each fidelity is the highest that any attack reached with that much or less: no data, other images, or some of "
    "the victim's own training data. The floor is that last attacker with no queries, whom no server can stop."
)


def audit_page(results: AuditResults, folder: Path) -> Page:
    page, settings = sweep_page(results, folder), results.settings
    judged = settings if results.own is None else [settings[results.own]]
    verdicts = {setting.verdict for setting in judged}
    page.title = f"splitaudit {'quick ' * results.quick}audit: {folder.absolute().name}"
    page.tone = "safe" if "meets the limits" in verdicts else "unsafe" if verdicts == {"unsafe"} else "open"
    page.verdict = list(_verdict(results))
    page.sheets = [Sheet("Settings", [_row(setting, results) for setting in settings], "audit.csv", LEGEND)]
    page.notes = [f"{each.name}: {each.verdict}. {_sentence(each.reasons)}" for each in settings if each.reasons]
    page.charts = [_by_cut(results), _by_queries(results), _trade_off(results)]
    page.pictures = {
        f"{each.name}: MSE {each.inversion_mse:.4f}": folder / each.picture for each in settings if each.picture
    }
    return page


def _verdict(results: AuditResults) -> Iterator[str]:
    limits, settings = results.limits, results.settings
    if results.own is not None:
        own = settings[results.own]
        verb = "" if own.verdict == "meets the limits" else "is "
        yield f"Your setting, {own.name}, {verb}{own.verdict}. {_sentence(own.reasons)}".strip()
    undecided = [setting.name for setting in settings if setting.verdict == "undecided"]
    if recommended := results.recommended:
        others = f" These meet them too: {'; '.join(each.name for each in recommended[1:])}." * (len(recommended) > 1)
        yield f"Use {recommended[0].name}. It met your limits against every attack in the suite.{others}"
    elif undecided:
        yield f"No setting was shown to meet your limits. Not ruled out: {'; '.join(undecided)}."
    else:
        yield "No setting that was tried meets your limits."
    yield (
        f"The limits: fidelity of at most {limits.max_fidelity:.1%} for an attacker with {HOLDS[limits.attacker]}, "
        f"inversion MSE of at least {limits.min_inversion_mse:g} and SSIM of at most {limits.max_inversion_ssim:g}, "
        f"and at most {100 * limits.max_accuracy_lost:g} points of accuracy lost."
    )
    if results.quick:
        yield "This was a quick audit. It can show that a cut is unsafe, never that it is safe."
    if not results.complete:
        yield "Some attacks failed to run, which is no sign of safety."


def _sentence(reasons: list[str]) -> str:
    text = ", and ".join(reasons[:3])
    return f"{text[0].upper()}{text[1:]}." if text else ""


def _row(setting: Setting, results: AuditResults) -> dict[str, Any]:
    return {
        "server_layers": setting.server_layers,
        "defences": setting.defences,
        "verdict": setting.verdict,
        **{holding.replace("-", "_"): setting.fidelity[holding] for holding in _holdings(results)},
        **setting.model_dump(
            include={
                "floor",
                "inversion_mse",
                "inversion_ssim",
                "victim_accuracy",
                "accuracy_lost",
                "step_bytes",
                "client_share",
            }
        ),
    }


def _holdings(results: AuditResults) -> list[Any]:
    """An attacker with other images is shown only if one was tried."""
    differs = any(each.fidelity["other-images"] != each.fidelity["no-data"] for each in results.settings)
    return [holding for holding in HOLDS if holding != "other-images" or results.limits.auxiliary or differs]


def _named(defences: str, name: str) -> str:
    return name if defences == UNDEFENDED else f"{name}, {defences}"


def _by_cut(results: AuditResults) -> Chart:
    lines: Lines = defaultdict(list)
    for each in results.settings:
        values = {HOLDS[holding]: each.fidelity[holding] for holding in _holdings(results)} | {"no queries": each.floor}
        for name, value in values.items():
            if value is not None:
                lines[_named(each.defences, name)].append((each.server_layers, 100 * value, 0))
    limit = 100 * results.limits.max_fidelity
    return Chart("fidelity-by-cut", "Fidelity against the cut", "server layers, N", "fidelity, %", lines, y_limit=limit)


def _by_queries(results: AuditResults) -> Chart:
    lines: Lines = defaultdict(list)
    for each in results.outcomes:
        on_curve = (each.attack == PREFIX + "probe" or SMALL_BUDGET.fullmatch(each.attack)) and each.point[
            CASE
        ] == results.settings[0].defences
        if on_curve and each.fidelity is not None and each.point.get("training.mode", "frozen") == "frozen":
            lines[f"N={each.point[CUT]}"].append((each.queries, 100 * each.fidelity, 0))
    title, limit = "Fidelity against queries: Probe-ME with no data", 100 * results.limits.max_fidelity
    return Chart("fidelity-by-queries", title, "queries", "fidelity, %", lines, y_limit=limit)


def _trade_off(results: AuditResults) -> Chart:
    lines: Lines = defaultdict(list)
    labels, limits = {}, results.limits
    for each in results.settings:
        if each.inversion_mse is not None and each.fidelity[limits.attacker] is not None:
            place = each.inversion_mse, 100 * results.stolen(each)
            lines["no defence" if each.defences == UNDEFENDED else each.defences].append((*place, 0))
            labels[place] = f"N={each.server_layers}"
    titles = "The trade-off: lower right is safer", "inversion MSE", "fidelity, %"
    return Chart("trade-off", *titles, lines, limits.min_inversion_mse, 100 * limits.max_fidelity, labels)
