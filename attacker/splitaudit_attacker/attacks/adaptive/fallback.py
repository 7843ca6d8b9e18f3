"""Making the most of answers that a defence has spoiled or cut short."""

from splitaudit_attacker.attacks.train import Train
from splitaudit_attacker.fitting.settings import FitSettings
from splitaudit_attacker.fitting.transcript import Transcript
from splitaudit_attacker.workbench import Workbench

ANSWERS_PER_SAMPLE = 2  # About what a labelled image is worth.


def fall_back(bench: Workbench, transcript: Transcript, settings: FitSettings) -> None:
    """Stop querying, and fit the surrogate to the answers so far, or to the samples if those are worth more."""
    bench.oracle.finish()
    enough = len(transcript) >= max(1, ANSWERS_PER_SAMPLE * len(bench.samples or ()))
    # From public weights the answers' fit is gentle, and so keeps what the samples have taught.
    if bench.samples is not None and (settings.public_rate or not enough):
        Train().suited_to(bench).run(bench)
    if enough:
        transcript.fit(bench, settings)
