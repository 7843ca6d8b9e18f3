"""Taking turns on a learning server, where only the latest answers are worth keeping."""

from splitaudit_attacker.fitting.transcript import Transcript
from splitaudit_attacker.synthesis.inputs import InputSource
from splitaudit_attacker.workbench import Workbench


def collect_latest(bench: Workbench, transcript: Transcript, steps: int, synthesis_steps: int | None = None) -> None:
    """Spend every turn, with new inputs and random labels in the last `steps` steps."""
    oracle, rows = bench.oracle, bench.oracle.batch_size
    # If the answers may stop early, then any turn may be one that counts.
    may_stop = any(each.may_stop_answering for each in bench.architecture.defences)
    fresh = oracle.remaining if may_stop else min(oracle.remaining, steps * oracle.rows_per_step)
    source = InputSource(bench, fresh, synthesis_steps)
    inputs, labels = source.inputs(rows), bench.random_labels(rows)
    for _ in bench.metrics.track("collecting gradients", oracle.remaining, rows):
        # New inputs with random labels teach the server to be unsure of all such inputs, which flattens the slopes
        # that are to be copied. One batch that is repeated teaches it little else.
        if oracle.remaining < fresh:
            inputs, labels = source.inputs(rows), bench.random_labels(rows)
        activations = source.encode(inputs)
        transcript.add(activations, labels, oracle.query(activations, labels).gradient)
