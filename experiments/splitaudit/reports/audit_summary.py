"""The three sentences that open an audit's report: what leaks, to whom, and what to do."""

from splitaudit.audits.results import UNDEFENDED, AttackScore, AuditResults, CutVerdict
from splitaudit.audits.settings import HOLDINGS, AuditSettings
from splitaudit.audits.verdict import exposure, theft


def summary(results: AuditResults) -> list[str]:
    limits, setting = results.limits, results.deciding
    if results.own is None and setting.verdict == "unsafe" and len(results.settings) > 1:
        return [*_everywhere(results), _next_step(results)]
    thief, exposed = _thief(setting, limits), any(exposure(setting, limits))
    layers = "layer" if setting.server_layers == 1 else f"{setting.server_layers} layers"
    defended = "no defence" if setting.defences == UNDEFENDED else f"the defence {setting.defences}"
    opening = "With" if results.own is not None or len(results.settings) == 1 else "At best, with"
    found = _leaks(setting, thief, exposed=exposed) or _without_leaks(setting, limits)
    return [
        f"{opening} the last {layers} on the server and {defended}, {found}.",
        _who(setting, thief, exposed=exposed),
        _next_step(results),
    ]


def _everywhere(results: AuditResults) -> list[str]:
    """Where every setting is unsafe, though perhaps not all in the same way."""
    limits, noun, count = results.limits, results.deciding.noun, len(results.settings)
    thieves = [(each, thief) for each in results.settings if (thief := _thief(each, limits))]
    exposed = sum(any(exposure(each, limits)) for each in results.settings)
    leaks = {"your model can be copied": len(thieves), f"the clients' {noun} can be rebuilt": exposed}
    least = "at least " * any(each.stopped for each in results.settings)
    counts = {n: "all of them" if n == count else f"{least}{n}" for n in leaks.values()}
    found = ", and ".join(f"in {counts[n]} {leak}" for leak, n in leaks.items() if n)
    setting, thief = max(thieves, key=lambda pair: _threat(pair[1]), default=(results.deciding, None))
    return [
        f"Each of the {count} ways that were tried to divide this model between clients and a server leaks: {found}.",
        _who(setting, thief, exposed=exposed > 0),
    ]


def _thief(setting: CutVerdict, limits: AuditSettings) -> AttackScore | None:
    """The best attack, if theft is past a limit."""
    covered = [each for each in setting.attacks if limits.covers(each.holding) and any(theft(setting, limits))]
    return max(covered, key=_threat, default=None)


def _threat(attack: AttackScore) -> tuple[int, int, float]:
    """Of copies that are as good to the nearest point, the one that needs least data is the worst news."""
    fidelity = attack.balanced_fidelity or attack.fidelity
    return int(100 * fidelity), -HOLDINGS.index(attack.holding), fidelity


def _leaks(setting: CutVerdict, thief: AttackScore | None, *, exposed: bool) -> str:
    leaks = [f"the clients' {setting.noun} can be rebuilt from what they send"] * exposed
    if thief:
        share = f"{'at least ' * (setting.stopped and thief.fidelity < 1)}{int(100 * thief.fidelity)} of 100"
        leaks.append(
            f"your model can be copied: the copy gives the same answer as yours on {share} test {setting.noun}"
        )
    return ", and ".join(leaks)


def _without_leaks(setting: CutVerdict, limits: AuditSettings) -> str:
    if setting.verdict == "meets the limits":
        return "neither your model nor the clients' data leaked more than you allow"
    if setting.verdict == "unsafe":
        return "more leaks than you allow"
    if (setting.gain or 0) > limits.max_gain:
        return "your model seems to leak more than you allow, but the audit stopped before it could confirm that"
    if _has_no_lead(setting) and (fidelity := setting.fidelity[limits.attacker]) is not None:
        return (
            f"a copy gives the same answer as your model on {int(100 * fidelity)} of 100 test {setting.noun}, but the "
            "audit cannot tell your model from one that the same client could train alone"
        )
    if not (setting.attacks or setting.inversions):
        return "nothing was measured, so anything may leak"
    return "no leak past your limits was found, which does not show that there is none"


def _has_no_lead(setting: CutVerdict) -> bool:
    return bool(setting.gains) and setting.gain is None


def _who(setting: CutVerdict, thief: AttackScore | None, *, exposed: bool) -> str:
    server = f"whoever runs the server can rebuild the {setting.noun} without the clients noticing"
    if not thief:
        return f"{server[0].upper()}{server[1:]}." if exposed else _tried(setting)
    holds = {
        "no-data": "no data of its own",
        "other-images": f"only unrelated {setting.noun}",
        "training-images": f"some training {setting.noun}",
    }[thief.holding]
    asks = f"{thief.queries:,} {setting.noun} sent to the server" if thief.queries else "the layers that it is handed"
    return f"Any client can make such a copy, with {holds} and {asks}{f', and {server}' * exposed}."


def _tried(setting: CutVerdict) -> str:
    roles = {
        "a client that tries to copy the model": bool(setting.attacks),
        "a server that tries to rebuild the clients' data": bool(setting.inversions),
    }
    played, missing = ([role for role, ran in roles.items() if ran == wanted] for wanted in (True, False))
    if not played:
        return f"The audit has yet to play {' and '.join(missing)}."
    return f"The audit played {' and '.join(played)}{''.join(f', but not yet {role}' for role in missing)}."


def _next_step(results: AuditResults) -> str:
    nearest, limits = results.closest, results.limits
    if results.deciding.verdict == "meets the limits" and results.own is not None:
        return "You can keep this setting."
    if nearest.verdict == "meets the limits":
        return f"Use {nearest.name}, which met your limits against every attack."
    if nearest.verdict == "too costly":
        return f"The closest setting is {nearest.name}, but {nearest.reasons[0]}: allow that, and audit it again."
    if nearest.verdict == "undecided":
        if results.stopped_by:
            return f"Run the audit again with more --time, which continues it: {nearest.name} is still open."
        if limits.limits_gain and _has_no_lead(nearest):
            return f"Give more test {nearest.noun}, or judge by audit.max_fidelity with audit.max_gain = 1."
        if results.quick:
            return f"Run the audit without --quick, since {nearest.name} may be safe and only that can show it."
        return f"The closest setting is {nearest.name}, which cannot pass until this is settled: {nearest.reasons[0]}."
    lacks = ["keep the model from being copied"] * any(theft(nearest, limits))
    lacks += [f"hide the {nearest.noun}"] * any(exposure(nearest, limits))
    lacks += ["withstand the attacks that did not run"] * (nearest.stopped and len(lacks) < 2)
    return (
        "Give this model only to parties that you trust, or add a defence to the config and audit again: the closest "
        f"setting, {nearest.name}, still has to {' and '.join(lacks)}."
    )
