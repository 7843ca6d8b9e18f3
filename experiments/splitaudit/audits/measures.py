"""From the cells of one setting to its figures, with no limit applied yet."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from splitaudit.audits.entries import holding_of, in_plain_words
from splitaudit.audits.gain import gains, lasting, share_margin
from splitaudit.audits.results import AttackScore, CutVerdict, InversionScore
from splitaudit.audits.scheduling.efforts import EFFORT
from splitaudit.audits.settings import HOLDINGS, AttackerData
from splitaudit.audits.suite import UNNAMED, Suite, has_unnamed_start
from splitaudit.evaluation.caveats import Caveat, distinct
from splitaudit.evaluation.predictions import Predictions
from splitaudit.evaluation.results import sharpest
from splitaudit.sweeps.cell_results import CellResults
from splitaudit_core.defences import Defence

DECIDING_EVERY = 5  # Of the test rows, these say whether a short attack is enough, and the others give its figures.
ONLY_FINISHED = (
    "only the finished victim was inverted, but a server that takes part in its training sees earlier activations "
    'too: training.mode "scratch" or "finetune" measures those'
)


class Measurer:
    def __init__(self, suite: Suite, outsider: Sequence[CellResults], out: Path) -> None:
        self._suite, self._out = suite, out
        self._suite_inversions = {table["id"] for effort in suite.efforts for table in suite.inversions(effort)}
        trained = suite.settings.attacker == "training-images"
        self._outsider_stopped = trained and all(EFFORT in each.cell.point for each in outsider)
        self._short_outsider = self._outsider_stopped or (trained and suite.quick)
        records = [record for cell in outsider for record in cell.attacks]
        self._failures = [each for record in records if record.result.error for each in record.result.caveats]
        self._trained_outsiders = [
            Predictions.read(record.run).surrogates[record.result.id]
            for record in records
            if record.run and record.result.status == "done"
        ]

    def setting(
        self, defences: str, server_layers: int, cells: Sequence[CellResults], layers: Sequence[Defence] = ()
    ) -> CutVerdict:
        """`layers` are defences that the suite does not know by a name."""
        cut = self._suite.model_cuts.measure(server_layers, layers or self._suite.defences(defences))
        attacks = [score for cell in cells for score in self._attacks(cell)]
        inversions = [
            InversionScore(
                extra=each.id not in self._suite_inversions, effort=cell.cell.point.get(EFFORT), **each.model_dump()
            )
            for cell in cells
            for each in cell.inversions
            if each.status == "done"
        ]
        pictures = {
            best.mse: (cell.run.root.relative_to(self._out) / best.picture).as_posix()
            for cell in cells
            if cell.run and (best := sharpest(cell.inversions)) and best.picture
        }
        victims = [cell.results.victim for cell in cells if cell.results]
        trials = [cell.work.cost for cell in cells if cell.work.cost]
        costs = [lost for each in trials for lost in (each.accuracy_lost, each.balanced_accuracy_lost)]
        judged = [each for each in attacks if self._suite.settings.covers(each.holding)]
        outsiders = [gain.outsider for attack in attacks for gain in attack.gains if gain.measure == "fidelity"]
        mse = min((each.mse for each in inversions), default=None)
        return CutVerdict(
            noun=self._suite.noun,
            defences=defences,
            server_layers=cut.server_layers,
            server_starts_at=cut.server_starts_at,
            attacks=attacks,
            inversions=inversions,
            fidelity={holding: self._highest(holding, attacks, outsiders) for holding in HOLDINGS},
            balanced_fidelity=max(_known(each.balanced_fidelity for each in judged), default=None),
            outsider=max(outsiders, default=None),
            outsider_stopped=self._outsider_stopped,
            short_outsider=self._short_outsider,
            floor=max((each.fidelity for each in attacks if each.role == "floor"), default=None),
            inversion_mse=mse,
            inversion_ssim=max(_known(each.ssim for each in inversions), default=None),
            victim_accuracy=min((victim.accuracy for victim in victims), default=None),
            victim_balanced_accuracy=min(_known(victim.balanced_accuracy for victim in victims), default=None),
            accuracy_lost=max(_known(costs), default=None),
            step_bytes=cut.step_bytes,
            client_share=cut.client_share,
            test_images=min((victim.test_images for victim in victims), default=None),
            picture=pictures.get(mse),
            caveats=distinct(map(_without_ids, [*self._caveats(cells), *self._failures])),
        )

    def _highest(
        self, holding: AttackerData, attacks: Sequence[AttackScore], outsiders: Sequence[float]
    ) -> float | None:
        """Whoever holds more can do as much, and an attacker can do what its outsider does."""
        held = HOLDINGS[: HOLDINGS.index(holding) + 1]
        reached = [each.fidelity for each in attacks if each.holding in held]
        if self._suite.settings.attacker not in held and not any(e.queries for e in attacks if e.holding in held):
            return None  # A floor alone would pass for all that this attacker can do.
        return max([*reached, *(outsiders if self._suite.settings.attacker in held else ())], default=None)

    def _attacks(self, cell: CellResults) -> Iterator[AttackScore]:
        read = {run: Predictions.read(run) for run in {record.run for record in cell.attacks} if run}
        for record in cell.attacks:
            attack, result, holding = record.attack, record.result, holding_of(record.attack)
            if record.run is None or result.fidelity is None or result.queries is None:
                continue
            named, effort = read[record.run], cell.cell.point.get(EFFORT)
            deciding = torch.arange(len(named.truth)) % DECIDING_EVERY == 0
            shown, task = ~deciding if effort else slice(None), self._suite.model_cuts.task
            rows = named.surrogates[result.id], named.victims[result.id], named.truth, *self._outsiders(named)
            copy, victim, truth, *outsiders = (each[shown] for each in rows)
            score = AttackScore(
                id=attack.id,
                name=attack.name,
                role=self._suite.role(attack.id),
                holding=holding,
                mode=cell.config.training.mode,
                queries=result.queries,
                fidelity=task.score(copy, victim),
                balanced_fidelity=result.balanced_fidelity and task.score(copy, victim, balanced=True),
                effort=effort,
            )
            if self._suite.settings.covers(holding) and not self._failures:
                score.gains = gains(task, copy, victim, truth, outsiders)
                judged = [each[deciding] for each in rows] if effort else rows
                score.decisive = self._is_past_a_limit(*judged, final=not effort)
            yield score

    def _is_past_a_limit(self, copy: Tensor, victim: Tensor, truth: Tensor, *outsiders: Tensor, final: bool) -> bool:
        """Unless the attack is `final`, it must be so beyond the noise of these rows."""
        limits, task = self._suite.settings, self._suite.model_cuts.task
        found = _known(each.value if final else each.at_least for each in gains(task, copy, victim, truth, outsiders))
        if any(lasting(gain, outsider_stopped=self._outsider_stopped) > limits.max_gain for gain in found):
            return True
        fidelity = task.score(copy, victim, balanced=task.is_lopsided(truth))
        margin = 0 if final else share_margin(fidelity, len(truth))
        return limits.max_fidelity is not None and fidelity - margin > limits.max_fidelity

    def _outsiders(self, named: Predictions) -> list[Tensor]:
        """Even with no data, one can name the commonest class, or use a public model as it is."""
        commonest = torch.full_like(named.truth, int(named.truth.mode().values))
        return [commonest, *([] if named.public is None else [named.public]), *self._trained_outsiders]

    def _caveats(self, cells: Sequence[CellResults]) -> Iterator[Caveat]:
        limits = self._suite.settings
        for cell in cells:
            yield from cell.caveats
            top = EFFORT not in cell.cell.point  # A lesser effort is expected to fall short.
            for record in cell.attacks:
                # One that the limits do not apply to cannot have made the setting look safer than it is.
                judged = limits.limits_theft and limits.covers(holding_of(record.attack))
                counts = top and judged and self._suite.role(record.attack.id) != "curve"
                yield from record.result.caveats if counts or record.result.error else ()
            for inversion in cell.inversions:
                yield from inversion.caveats if (top and limits.limits_inversion) or inversion.error else ()
            if has_unnamed_start(cell.config):
                yield Caveat(text=UNNAMED)
        configs = [cell.config for cell in cells]
        if configs and not any(each.plan.inverts_training for each in configs):
            if any(each.plan.training_is_seen for each in configs):
                text = "assessment.invert_training is false, so what the server sees during training was not measured"
                yield Caveat(text=text, blocks=limits.limits_inversion)
            elif not all(each.plan.pretrained for each in configs):
                yield Caveat(text=ONLY_FINISHED, blocks=False)


def _without_ids(caveat: Caveat) -> Caveat:
    return caveat.model_copy(update={"text": in_plain_words(caveat.text)})


def _known(figures: Iterable[float | None]) -> list[float]:
    return [figure for figure in figures if figure is not None]
