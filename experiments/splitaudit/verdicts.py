"""A run's results in sentences, for the terminal and the report."""

from collections.abc import Iterator

from splitaudit.results import Results


def defence_lines(results: Results) -> Iterator[str]:
    if not results.defences:
        return
    names = ", ".join(defence["name"].rpartition(":")[2] for defence in results.defences)
    if (cost := results.cost) is None or cost.accuracy_lost is None:
        yield f"Defences: {names}. Their cost in accuracy was not measured."
    else:
        yield (
            f"Defences: {names}. Honest training{' from random weights' * cost.afresh} reaches {cost.accuracy:.1%} "
            f"under them and {cost.undefended_accuracy:.1%} without: a cost of {100 * cost.accuracy_lost:.1f} points."
        )
    if strongest := results.strongest:
        yield f"The strongest attack under them is {strongest.id}, at {strongest.fidelity:.1%} fidelity."
    if guard := results.guard:
        yield (
            f"The guard doubted {guard.suspect_batches:,} of {guard.batches:,} honest batches, "
            f"and flagged {len({flag.client for flag in guard.false_alarms})} honest clients."
        )
        for attack in (attack for attack in results.attacks if attack.flags):
            first, seats = attack.flags[0], f" (and {len(attack.flags) - 1} colluders)" * (len(attack.flags) > 1)
            yield f"It flagged {attack.id} after {first.queries:,} queries{seats}: {'; '.join(first.reasons)}."
