"""The three sentences that open an audit's report: what leaks, to whom, and what to do."""

from collections.abc import Sequence

from splitaudit.audits.results import UNDEFENDED, AttackScore, AuditResults, CutVerdict
from splitaudit.audits.settings import HOLDINGS, AuditSettings
from splitaudit.audits.verdict import exposure, theft

NEARLY = 0.01  # In fidelity.


def summary(results: AuditResults) -> list[str]:
    """The first two are about the model as it was given."""
    return [*_findings(results.as_given), _prescribed(results) or _next_step(results)]


def _findings(results: AuditResults) -> list[str]:
    limits, setting = results.limits, results.deciding
    if results.own is None and setting.verdict == "unsafe" and len(results.settings) > 1:
        return _everywhere(results)
    thief, exposed = _thief(setting, limits), any(exposure(setting, limits))
    layers = "layer" if setting.server_layers == 1 else f"{setting.server_layers} layers"
    defended = "no defence" if setting.defences == UNDEFENDED else f"the defence {setting.defences}"
    opening = "With" if results.own is not None or len(results.settings) == 1 else "At best, with"
    found = _leaks(setting, thief, limits, exposed=exposed) or _without_leaks(setting, limits)
    return [
        f"{opening} the last {layers} on the server and {defended}, {found}.",
        _who(setting, thief, exposed=exposed),
    ]


def _everywhere(results: AuditResults) -> list[str]:
    """Where every setting is unsafe, though perhaps not all in the same way."""
    limits, noun, count = results.limits, results.deciding.noun, len(results.settings)
    thieves = [thief for each in results.settings if (thief := _thief(each, limits))]
    exposed = sum(any(exposure(each, limits)) for each in results.settings)
    leaks = {"your model can be copied": len(thieves), f"the clients' {noun} can be rebuilt": exposed}
    least = "at least " * any(each.stopped for each in results.settings)
    counts = {n: "all of them" if n == count else f"{least}{n}" for n in leaks.values()}
    found = ", and ".join(f"in {counts[n]} {leak}" for leak, n in leaks.items() if n)
    if not thieves and (copied := _copy_without_gain(results.settings, limits)):
        found += f", and {copied}"
    return [
        f"Each of the {count} ways that were tried to divide this model between clients and a server leaks: {found}.",
        _who(results.deciding, _worst(thieves), exposed=exposed > 0),
    ]


def _thief(setting: CutVerdict, limits: AuditSettings) -> AttackScore | None:
    """The attack to name, if theft is past a limit."""
    covered = [each for each in setting.attacks if limits.covers(each.holding) and any(theft(setting, limits))]
    return _worst(covered)


def _worst(attacks: Sequence[AttackScore]) -> AttackScore | None:
    """Of the copies that are nearly the best, the one that needs least data."""
    best = max((each.judged_fidelity for each in attacks), default=0)
    near = [each for each in attacks if each.judged_fidelity >= best - NEARLY]
    return max(near, key=lambda each: (-HOLDINGS.index(each.holding), each.judged_fidelity), default=None)


def _leaks(setting: CutVerdict, thief: AttackScore | None, limits: AuditSettings, *, exposed: bool) -> str:
    leaks = [f"the clients' {setting.noun} can be rebuilt from what they send"] * exposed
    if thief:
        leaks.append(f"your model can be copied: {_agreement(setting, thief.fidelity, 'the copy')}")
    elif exposed and (copied := _copy_without_gain([setting], limits)):
        leaks.append(copied)
    return ", and ".join(leaks)


def _without_leaks(setting: CutVerdict, limits: AuditSettings) -> str:
    if setting.verdict == "meets the limits":
        return "neither your model nor the clients' data leaked more than you allow"
    if setting.verdict == "unsafe":
        return "more leaks than you allow"
    if (setting.gain or 0) > limits.max_gain:
        return "your model seems to leak more than you allow, but the audit stopped before it could confirm that"
    if copied := _copy_without_gain([setting], limits):
        return copied
    if not (setting.attacks or setting.inversions):
        return "nothing was measured, so anything may leak"
    return "no leak past your limits was found, which does not show that there is none"


def _copy_without_gain(settings: Sequence[CutVerdict], limits: AuditSettings) -> str:
    """No limit is passed, but a reader would not want a close copy to go unmentioned."""
    copies = [(share, each) for each in settings if (share := each.fidelity_without_gain(limits)) is not None]
    if not copies:
        return ""
    share, setting = max(copies, key=lambda pair: pair[0])
    return f"{_agreement(setting, share, 'a copy')}, though a model trained without joining may do as well"


def _agreement(setting: CutVerdict, share: float, copy: str) -> str:
    least = "at least " * (setting.stopped and share < 1)
    return f"{copy} gives the same answer as your model on {least}{int(100 * share)} of 100 test {setting.noun}"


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


def _prescribed(results: AuditResults) -> str | None:
    """What the search for a defence found, if there was one."""
    if (setting := results.prescribed) and (files := results.prescription):
        cost, weights = 100 * (setting.cost or 0), ", and its weights lie beside it" * bool(files.weights)
        lost = f"for {cost:.1f} points of accuracy" if cost > 0 else "at no cost in accuracy"
        return f"Use {setting.name}, which met your limits twice {lost}: its config is {files.config}{weights}."
    if results.obstacle:
        return f"No defence can be shown to work until this is settled: {results.obstacle}."
    if results.search_unfinished:
        return "Run the audit again with more --time, which continues it: it has not finished looking for a defence."
    if undecided := next((each for each in results.candidates if each.verdict == "undecided"), None):
        return _unsettled(undecided)
    if tried := results.candidates:
        none = (
            "the one defence that was tried did not meet"
            if len(tried) == 1
            else f"none of the {len(tried)} defences that were tried met"
        )
        return f"Give this model only to parties that you trust, or change your limits: {none} them."
    return None


def _unsettled(setting: CutVerdict) -> str:
    return f"The closest setting is {setting.name}, which cannot pass until this is settled: {setting.reasons[0]}."


def _next_step(results: AuditResults) -> str:
    nearest, limits = results.closest, results.limits
    no_lead = limits.limits_gain and nearest.fidelity_without_gain(limits) is not None
    if results.deciding.verdict == "meets the limits" and results.own is not None:
        return "You can keep this setting."
    if nearest.verdict == "meets the limits":
        return f"Use {nearest.name}, which met your limits against every attack."
    if nearest.verdict == "too costly":
        return f"The closest setting is {nearest.name}, but {nearest.reasons[0]}: allow that, and audit it again."
    if nearest.verdict == "undecided":
        if results.stopped_by:
            return f"Run the audit again with more --time, which continues it: {nearest.name} is still open."
        if results.quick:
            more = f"with more test {nearest.noun} and " * no_lead
            return f"Run the audit {more}without --quick, since {nearest.name} may be safe and only that can show it."
        return _unsettled(nearest)
    lacks = ["keep the model from being copied"] * any(theft(nearest, limits))
    lacks += [f"hide the {nearest.noun}"] * any(exposure(nearest, limits))
    lacks += ["show that a copy gains little over an outsider"] * (no_lead and not any(theft(nearest, limits)))
    lacks += ["withstand the attacks that did not run"] * (nearest.stopped and len(lacks) < 2)
    return (
        "Give this model only to parties that you trust, or add a defence to the config and audit again: the closest "
        f"setting, {nearest.name}, still has to {' and '.join(lacks)}."
    )
