"""The report of an audit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from splitaudit.audits.results import UNDEFENDED, AuditResults, CutVerdict
from splitaudit.audits.settings import HOLDINGS, AttackerData, AuditSettings
from splitaudit.audits.verdict import QUICK
from splitaudit.reports.audit_summary import summary
from splitaudit.reports.columns import column_sheets
from splitaudit.reports.cut_map import cut_maps
from splitaudit.reports.of_sweep import device_notes, sweep_page
from splitaudit.reports.page import BALANCED, Chart, Lines, Page, Sheet, notes_of

TERMS = {
    "N": "the number of layers on the server. Clients run those before them",
    "Gain": "how much of your model's lead over an outsider the best copy takes, from 0 (none) to 1 (all of it)",
    "Outsider": "how often a model agrees with yours if it was trained on the attacker's data, without ever joining",
    "No data, Other data, Own data": "how often the best copy agrees with your model, by what the attacker holds",
    "Floor": "the same for an attacker that sends the server nothing, and so cannot be stopped by it",
    "Inversion MSE, SSIM": "the error of the server's rebuilt inputs, and their likeness to the real ones from 0 to 1",
    "Victim": "the accuracy of your own model",
    "Cost": "the points of that accuracy that the defences take away",
    "Bytes a step, Client compute": "what a client sends and receives for one batch, and its share of the arithmetic",
}
BOUNDS = "≥ and ≤ mark a setting whose attacks stopped early, and might have gone further. A blank was not measured."
SHORT_OUTSIDER = "The outsider had only a short training, so a full audit may find a lower gain."
AT_LEAST = ("no_data", "other_images", "training_images", "floor", "balanced_fidelity", "inversion_ssim")
SIGNS = dict.fromkeys(AT_LEAST, "≥") | {"inversion_mse": "≤"}


def audit_page(results: AuditResults, folder: Path) -> Page:
    settings = results.settings
    page = sweep_page(results, folder) if results.rows else Page("", [], config=results.config)
    page.title = f"splitaudit {'quick ' * results.quick}audit: {folder.absolute().name}"
    given = results.as_given.verdict  # A prescription does not make the user's own model safe.
    page.tone = "safe" if given == "meets the limits" else "unsafe" if given == "unsafe" else "open"
    page.verdict = list(_verdict(results))
    if results.lists_attacks:
        page.summary, page.cuts = summary(results), cut_maps(results)
    notes = [BOUNDS] * any(each.stopped for each in settings)
    notes += [SHORT_OUTSIDER] * any(each.short_outsider for each in settings)
    notes += [BALANCED] * any(each.balanced_fidelity is not None for each in settings)
    columns, all_columns = column_sheets(
        (each.model_dump(include={"server_layers", "defences"}), each.columns) for each in settings
    )
    rows, bounds = [_row(each, results) for each in settings], [_signs(each, results.limits) for each in settings]
    page.sheets, page.terms = [Sheet("Settings", rows, "audit.csv", " ".join(notes), bounds), columns], TERMS
    page.exports.append(all_columns)
    page.notes = [
        *(f"{each.name} {_explained(each)}" for each in settings),
        *notes_of(caveat for each in settings for caveat in each.caveats),
        *device_notes(results.outcomes),
    ]
    page.warnings = _warnings(settings)
    page.charts = [_gain_by_cut(results), _by_cut(results), _by_queries(results), _trade_off(results)]
    page.curves = page.curves[:1]  # The attacks' losses help no decision, and each run's own metrics have them.
    page.pictures = {each.name: folder / each.picture for each in settings if each.picture}
    return page


def _signs(setting: CutVerdict, limits: AuditSettings) -> dict[str, str]:
    return (SIGNS if setting.stopped else {}) | ({"gain": "≥"} if setting.gain_is_bound(limits) else {})


def _warnings(settings: Sequence[CutVerdict]) -> list[str]:
    """A doubt that an attack did its best cannot change a verdict of unsafe."""
    names: dict[str, list[str]] = defaultdict(list)
    for setting in settings:
        for caveat in setting.caveats:
            if caveat.blocks and caveat.text != QUICK and (setting.verdict != "unsafe" or caveat.of_victim):
                names[caveat.text].append(setting.name)
    return [
        f"{'In every setting' if len(each) == len(settings) > 1 else 'At ' + '; '.join(each)}: {text}."
        for text, each in names.items()
    ]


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
    if results.prescription:
        needs = f" with the weights in {results.prescription.weights}" * bool(results.prescription.weights)
        yield f"That holds only for {results.prescription.config}{needs}, and not for your model as it is."
    if results.own is None and not recommended:
        yield f"The best setting, {decided}"
    yield f"The limits: {'; '.join(_limits(results.limits, deciding))}."
    if results.quick:
        yield "This was a quick audit. It can show that a cut is unsafe, never that it is safe."
    if results.stopped_by:
        why = "ran out of time" if results.stopped_by == "time" else "was interrupted"
        yield f"The audit {why} before its work was done. Running it again continues from here."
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
        **({"stopped_early": "yes" if setting.stopped else "no"} if results.lists_attacks else {}),
    }


def _holdings(results: AuditResults) -> list[Any]:
    """An attacker with other images is shown only if one was tried."""
    differs = any(each.fidelity["other-images"] != each.fidelity["no-data"] for each in results.settings)
    return [holding for holding in HOLDINGS if holding != "other-images" or results.limits.auxiliary or differs]


def _defended(setting: CutVerdict) -> str:
    return "no defence" if setting.defences == UNDEFENDED else setting.defences


def _fidelity_limit(results: AuditResults) -> float | None:
    return results.limits.max_fidelity and 100 * results.limits.max_fidelity


def _gain_by_cut(results: AuditResults) -> Chart:
    lines: Lines = defaultdict(list)
    for each in results.settings:
        if each.gain is not None:
            lines[_defended(each)].append((each.server_layers, each.gain, 0))
    bounds = {(each.server_layers, each.gain or 0) for each in results.settings if each.gain_is_bound(results.limits)}
    titles = "Gain against the cut", "server layers, N", "gain"
    return Chart("gain-by-cut", *titles, lines, y_limit=results.limits.max_gain, bounds=bounds)


def _by_cut(results: AuditResults) -> Chart:
    lines: Lines = defaultdict(list)
    bounds = set()
    shown = results.settings[0] if results.deciding.entries else results.deciding  # A candidate has only one cut.
    for each in (each for each in results.settings if each.defences == shown.defences):
        values = {_holds(holding, each): each.fidelity[holding] for holding in _holdings(results)}
        for name, value in (values | {"no queries": each.floor, "outsider": each.outsider}).items():
            if value is not None:
                lines[name].append((each.server_layers, 100 * value, 0))
                bounds |= {(each.server_layers, 100 * value)} if each.stopped else set()
    titles = f"Fidelity against the cut, with {_defended(shown)}", "server layers, N", "fidelity, %"
    return Chart("fidelity-by-cut", *titles, lines, y_limit=_fidelity_limit(results), bounds=bounds)


def _by_queries(results: AuditResults) -> Chart:
    lines: Lines = defaultdict(list)
    for setting in (each for each in results.settings if each.defences == results.settings[0].defences):
        best: dict[int, float] = {}
        for each in setting.attacks:
            if (each.name, each.holding, each.mode) == ("probe", "no-data", "frozen") and each.role != "own":
                best |= {} if each.measured_at else {each.queries: max(each.fidelity, best.get(each.queries, 0))}
        if best:
            lines[f"N={setting.server_layers}"] = [(queries, 100 * best[queries], 0) for queries in sorted(best)]
    titles = "Fidelity against queries, for a client with no data", "queries", "fidelity, %"
    return Chart("fidelity-by-queries", *titles, lines, y_limit=_fidelity_limit(results))


def _trade_off(results: AuditResults) -> Chart:
    lines: Lines = defaultdict(list)
    labels, bounds, limits = {}, set(), results.limits
    for each in results.settings:
        if each.inversion_mse is not None and (fidelity := each.fidelity[limits.attacker]) is not None:
            place = each.inversion_mse, 100 * fidelity
            lines[_defended(each)].append((*place, 0))
            labels[place] = f"N={each.server_layers}"
            bounds |= {place} if each.stopped else set()
    least = [limits.least_mse(each.mean_image.mse) for setting in results.settings for each in setting.inversions]
    titles = "The trade-off: lower right is safer", "inversion MSE", "fidelity, %"
    limit = max(least, default=limits.min_inversion_mse)
    return Chart("trade-off", *titles, lines, limit, _fidelity_limit(results), labels, bounds)
