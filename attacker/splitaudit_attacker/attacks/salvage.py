"""Making the most of answers that a defence has spoiled or cut short."""

from splitaudit_attacker.attacks.train import Train
from splitaudit_attacker.fitting import FitSettings
from splitaudit_attacker.probing.transcript import Transcript
from splitaudit_attacker.workbench import Workbench

ANSWERS_PER_SAMPLE = 2  # About what a labelled image is worth.


def fall_back(bench: Workbench, transcript: Transcript, settings: FitSettings) -> None:
    """Stop querying, and fit the surrogate to the answers so far, or to the samples if those are worth more."""
    bench.oracle.finish()
    if bench.samples is not None and len(transcript) < ANSWERS_PER_SAMPLE * len(bench.samples):
        Train().run(bench)
    elif len(transcript):
        transcript.fit(bench, settings)
