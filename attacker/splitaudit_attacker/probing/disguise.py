"""Batches that pass the guard: probes hidden among rows whose labels the server agrees with.

Those rows, the cover, are noisy copies of a few images whose class is known. An attacker with no labelled image has to
guess its first few, and each wrong guess costs a strike.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from splitaudit_attacker.probing.cover import KEPT_PER_CLASS, TRIAL_ROWS, Cover, Known
from splitaudit_attacker.probing.inputs import InputSource
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.data.images import normalise
from splitaudit_core.defences.answers import Guard

USUAL_ERRORS, CLASS_DRIFT = 0.2, 0.5  # What it supposes of honest clients: the drift is that of a single class.
MARGIN = 0.9  # The share of the guard's tolerance that it means to use.
DRIFT_MARGIN = 0.7  # Less for drift, as its own images have some already.
QUIET_SHARE = 0.25  # Of the channels' directions, those that noise may use.
REPEAT_MARGIN = 0.3  # And for repeats, as it knows only its own images' distances.
MIN_PROBES = 8
TRIAL_SHARE = 0.1
AGREED = 0.15  # A row's label is right if its gradient has under this share of a wrong one's energy.


@dataclass(frozen=True)
class Disguised:
    activations: Tensor
    labels: Tensor
    rows: list[Known]  # Copies of one image under one label share an entry.
    probes: int  # The last rows.


class Disguise:
    def __init__(self, bench: Workbench, guard: Guard, source: InputSource) -> None:
        self._bench, self._source, self._rows = bench, source, bench.oracle.batch_size
        self._classes = classes = bench.architecture.classes
        self._cover = Cover()
        if bench.samples:
            samples = bench.samples[: KEPT_PER_CLASS * classes]
            for image, label in zip(normalise(samples.pixels, bench.architecture.images), samples.labels, strict=True):
                self._cover.add(Known(image, int(label), rows=TRIAL_ROWS))
        self._spare_errors = guard.tolerance * guard.error_spread * (1 - 1 / classes - USUAL_ERRORS)
        self._label_share = min(1, bench.honest.label_share + MARGIN * guard.tolerance * guard.skew_spread)
        self._drift = DRIFT_MARGIN * guard.tolerance * guard.drift_spread + CLASS_DRIFT * (
            bench.honest.label_share - 1 / classes
        )
        self._nearness = math.exp(-REPEAT_MARGIN * guard.tolerance * guard.repeat_spread)  # Of copies to each other.
        self._boldness, self._wrong_energy = 0.5, 0.0
        self._guesses = self._guess()
        self.passed = self.withheld = 0

    def batch(self) -> Disguised:
        spare = max(1, min(self._rows - 1, round(self._boldness * self._spare_errors * self._rows)))
        copies = self._copies(self._rows - spare) or next(self._guesses)
        fresh = self._source.inputs(self._rows)
        probes = [
            Known(image.clone(), label)
            for image, label in zip(fresh[len(copies) :], self._probe_labels(copies), strict=True)
        ]
        # The batch is encoded among fresh images, as BatchNorm may be normalising by it.
        distinct = {id(each.image): each.image for each in copies}
        for place, image in enumerate(distinct.values()):
            fresh[place] = image
        places = {key: place for place, key in enumerate(distinct)}
        sources = [*(places[id(each.image)] for each in copies), *range(len(copies), self._rows)]
        activations = self._blend_in(self._source.encode(fresh), torch.tensor(sources), len(probes))
        labels = torch.tensor([each.label for each in (*copies, *probes)], device=fresh.device)
        return Disguised(activations, labels, [*copies, *probes], len(probes))

    def learn(self, batch: Disguised, gradient: Tensor) -> None:
        """Note which of the batch's labels the server agreed with, from the size of their gradients."""
        if not gradient.any():
            self.withheld, self._boldness = self.withheld + 1, self._boldness / 2
            return
        self.passed, self._boldness = self.passed + 1, min(MARGIN, self._boldness + 0.05)
        energy = gradient.flatten(1).square().sum(1)
        energy = energy - energy.quantile(0.2)  # What is left there is noise.
        # Most probes have a wrong label. A guess has few probes, but the last third of its rows are wrong.
        wrong = energy[-batch.probes :].median() if batch.probes >= MIN_PROBES else energy.quantile(0.8)
        self._wrong_energy = max(0.9 * self._wrong_energy, float(wrong), 1e-30)
        for known, share in zip(batch.rows, (energy / self._wrong_energy).tolist(), strict=True):
            known.rows, known.wrong = known.rows + 1, known.wrong + min(1, share)
        for known in dict.fromkeys(batch.rows):
            if known.error < AGREED:
                self._cover.add(known)

    def _copies(self, rows: int) -> list[Known]:
        """Reliable images, with their classes as even as can be, and a few that are on trial."""
        most, generator = self._most_of_a_label(), self._bench.generator
        if not (classes := self._cover.reliable(math.ceil(rows / most))):
            return []
        trial = [
            each for each in self._cover.untried()[: round(TRIAL_SHARE * rows / TRIAL_ROWS)] for _ in range(TRIAL_ROWS)
        ]
        counts, copies = Counter(each.label for each in trial), []
        for turn, draw in enumerate(torch.randint(2**30, (rows - len(trial),), generator=generator).tolist()):
            known = (held := classes[(turn + self.passed) % len(classes)])[draw % len(held)]
            counts[known.label] += 1
            copies += [known] * (counts[known.label] <= most)
        return copies + trial

    def _probe_labels(self, copies: list[Known]) -> list[int]:
        """Random, but for labels that the batch already has plenty of."""
        counts = torch.tensor([each.label for each in copies]).bincount(minlength=self._classes)
        room = (self._most_of_a_label() - counts).clamp(min=0) + 1e-6
        return torch.multinomial(room, self._rows, True, generator=self._bench.generator)[len(copies) :].tolist()

    def _guess(self) -> Iterator[list[Known]]:
        """Rows for a batch. The same few images get one labelling after another.

        They are as few as can fill the batch. The last may get several labels at once, of which one right one will do.
        """
        needed, most = math.ceil((1 - USUAL_ERRORS - MARGIN * self._spare_errors) * self._rows), self._most_of_a_label()
        whole, spread, size = min(self._classes - 1, max(1, needed // most)), 0, 0
        if most < needed:
            left = self._rows - whole * most
            spread = max(1, left // max(1, needed - whole * most))
            size = min(most, left // spread)
        while True:
            *firsts, final = self._unalike(whole + 1)
            order = torch.randperm(self._classes, generator=self._bench.generator).tolist()
            for first in itertools.permutations(order, whole):
                others = [label for label in order if label not in first]
                for start in range(0, len(others), spread or len(others)):
                    last = (others * 2)[start : start + min(spread, len(others))]
                    guesses = [(Known(*each), most) for each in zip(firsts, first, strict=False)]
                    guesses += [(Known(final, label), size) for label in last]
                    yield [known for known, copies in guesses for _ in range(copies)]

    def _unalike(self, count: int) -> Tensor:
        """Images that are likely to be of different classes, and firmly so."""
        images = self._source.inputs(self._rows)
        activations = self._source.encode(images)
        profiles = activations.flatten(2).mean(2) if activations.dim() > 2 else activations
        distances, chosen = torch.cdist(profiles, profiles), [0]
        for _ in range(count):
            chosen.append(int(distances[chosen[1:] or chosen].amin(0).argmax()))
        return images[chosen[1:]]

    def _most_of_a_label(self) -> int:
        return max(1, int(self._label_share * self._rows))

    def _blend_in(self, natural: Tensor, sources: Tensor, probes: int) -> Tensor:
        """Make the copies differ, and bring the batch's channel means near enough to those of natural rows."""
        rows, cover = natural[sources], slice(0, len(sources) - probes)
        apart = torch.cdist(natural.flatten(1), natural.flatten(1)).fill_diagonal_(math.inf).amin(1).median()
        noise = _unusual(torch.randn(rows[cover].shape, generator=self._bench.generator).to(rows.device), natural)
        lengths = noise.flatten(1).norm(dim=1).clamp(min=1e-12).view(-1, *[1] * (rows.dim() - 1))
        rows[cover] += noise / lengths * self._nearness * apart / math.sqrt(2)
        axes = tuple(range(2, rows.dim()))
        usual, own = (each.mean(axes, keepdim=True) if axes else each for each in (natural, rows))
        excess = own.mean(0) - usual.mean(0)
        drift = excess.square().mean().sqrt() / usual.var(0).mean().sqrt().clamp(min=1e-12)
        rows[cover] -= excess * (1 - self._drift / drift).clamp(min=0) * len(rows) / cover.stop
        return rows


def _unusual(noise: Tensor, natural: Tensor) -> Tensor:
    """The part of it along which natural activations vary least, which the server has learned to make little of."""
    channels = natural.movedim(1, 0).flatten(1)
    quiet = torch.linalg.eigh(channels @ channels.T).eigenvectors[:, : math.ceil(QUIET_SHARE * len(channels))]
    return (noise.movedim(1, -1) @ quiet @ quiet.T).movedim(-1, 1)
