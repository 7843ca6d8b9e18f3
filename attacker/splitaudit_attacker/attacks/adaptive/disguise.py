"""Batches that pass the guard: probes hidden among rows whose labels the server agrees with.

Those rows, the cover, are noisy copies of a few images whose class is known. An attacker with no labelled image has to
guess its first few, and each wrong guess costs a strike.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from splitaudit_attacker.attacks.adaptive.cover import KEPT_PER_CLASS, TRIAL_ROWS, Cover, Known
from splitaudit_attacker.synthesis.inputs import InputSource
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.defences.base import Margins

USUAL_ERRORS, CLASS_DRIFT = 0.2, 1.0  # What it supposes of honest clients: the drift is that of a single class.
MARGIN = 0.9  # The share of the guard's tolerance that it means to use.
DRIFT_MARGIN = 0.5  # Less for drift, as its own images have some already.
QUIET_SHARE = 0.25  # Of the channels' directions, those that noise may use.
REPEAT_MARGIN = 0.2  # And for repeats, as it knows only its own images' distances.
MAX_SETBACKS = 6  # Batches withheld in a row, after which it returns to its first cover, or else guesses afresh.
CONTRAST = 2.0  # Of the first images, against the mean activation.
MIN_PROBES = 8
TRIAL_SHARE = 0.1
AGREED = 0.15  # A row's label is right if its gradient has under this share of a wrong one's energy.


@dataclass(frozen=True)
class Disguised:
    activations: Tensor
    labels: Tensor
    rows: list[Known]  # Copies of one image under one label share an entry.
    probes: int  # The last rows.
    guessed: bool


class Disguise:
    def __init__(self, bench: Workbench, margins: Margins, source: InputSource) -> None:
        self._bench, self._source, self._rows = bench, source, bench.oracle.batch_size
        self._classes = classes = bench.architecture.classes
        self._cover, self._first_cover = Cover(), list[Known]()
        if bench.samples:
            samples = bench.samples[: KEPT_PER_CLASS * classes]
            activations = bench.encode_all(len(samples), lambda rows: bench.modality.prepare(samples.data[rows]))
            for activation, label in zip(activations, samples.labels.tolist(), strict=True):
                self._cover.add(Known(activation, label, rows=TRIAL_ROWS))
        self._spare_errors = margins.errors * (1 - 1 / classes - USUAL_ERRORS)
        self._label_share = min(1, bench.honest.label_share + MARGIN * margins.skew)
        self._drift = DRIFT_MARGIN * margins.drift + CLASS_DRIFT * (bench.honest.label_share - 1 / classes)
        self._nearness = math.exp(-REPEAT_MARGIN * margins.repeats)  # Of copies to each other.
        self._boldness, self._wrong_energy = 0.5, 0.0
        self._guesses = self._guess()
        self.passed = self.withheld = self._setbacks = 0

    def batch(self) -> Disguised:
        spare = max(1, min(self._rows - 1, round(self._boldness * self._spare_errors * self._rows)))
        natural = self._source.activations(self._rows)
        cover = self._copies(self._rows - spare)
        copies = cover or next(self._guesses)
        fresh = zip(natural[len(copies) :], self._probe_labels(copies), strict=True)
        rows = [*copies, *(Known(activation.clone(), label) for activation, label in fresh)]
        activations = torch.stack([each.activation for each in rows])
        self._blend_in(activations, len(copies), natural)
        labels = torch.tensor([each.label for each in rows], device=natural.device)
        return Disguised(activations, labels, rows, len(rows) - len(copies), guessed=not cover)

    def learn(self, batch: Disguised, gradient: Tensor) -> None:
        """Note which of the batch's labels the server agreed with, from the size of their gradients."""
        if not gradient.any():
            self.withheld, self._boldness = self.withheld + 1, self._boldness / 2
            self._setbacks += 1
            if self._setbacks == MAX_SETBACKS and not self._bench.samples:
                self._cover, self._setbacks = Cover(), 0
                while self._first_cover:
                    self._cover.add(self._first_cover.pop())
            return
        self._setbacks = 0
        self.passed, self._boldness = self.passed + 1, min(MARGIN, self._boldness + 0.05)
        energy = gradient.flatten(1).square().sum(1)
        energy = energy - energy.quantile(0.2)  # What is left there is noise.
        # Most probes have a wrong label. A guess has few probes, but the last third of its rows are wrong.
        wrong = energy[-batch.probes :].median() if batch.probes >= MIN_PROBES else energy.quantile(0.8)
        self._wrong_energy = max(0.9 * self._wrong_energy, float(wrong), 1e-30)
        for known, share in zip(batch.rows, (energy / self._wrong_energy).tolist(), strict=True):
            known.rows, known.wrong = known.rows + 1, known.wrong + min(1, share)
        entries = dict.fromkeys(batch.rows)
        if batch.guessed:
            # It passed, so each of its images was right under one label, however weakly the server holds to it.
            ranked = sorted(dict.fromkeys(batch.rows[: -batch.probes or None]), key=lambda known: -known.error)
            entries = dict.fromkeys({id(known.activation): known for known in ranked}.values())
            self._first_cover = [replace(known) for known in entries]
        for known in entries:
            if batch.guessed or known.error < AGREED:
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
        """Activations that are likely to be of different classes, and firmly so. Together they have little drift."""
        natural = self._source.activations(self._rows)
        profiles, chosen = _profiles(natural).flatten(1), [0]
        distances = torch.cdist(profiles, profiles)
        for _ in range(count):
            chosen.append(int(distances[chosen[1:] or chosen].amin(0).argmax()))
        rows = natural.mean(0).lerp(natural[chosen[1:]], CONTRAST)
        return rows - _excess(rows, natural, self._drift / 2)

    def _most_of_a_label(self) -> int:
        return max(1, int(self._label_share * self._rows))

    def _blend_in(self, rows: Tensor, copies: int, natural: Tensor) -> None:
        """Bring the batch's channel means near enough to those of natural rows, and make the copies differ."""
        rows -= _excess(rows, natural, self._drift)
        apart = torch.cdist(natural.flatten(1), natural.flatten(1)).fill_diagonal_(math.inf).amin(1).median()
        apart *= rows.flatten(1).norm(dim=1).mean() / natural.flatten(1).norm(dim=1).mean().clamp(min=1e-12)
        noise = _unusual(torch.randn(rows[:copies].shape, generator=self._bench.generator).to(rows.device), natural)
        lengths = noise.flatten(1).norm(dim=1).clamp(min=1e-12).view(-1, *[1] * (rows.dim() - 1))
        rows[:copies] += noise / lengths * self._nearness * apart / math.sqrt(2)


def _profiles(activations: Tensor) -> Tensor:
    return activations.mean(tuple(range(2, activations.dim())), keepdim=True) if activations.dim() > 2 else activations


def _excess(rows: Tensor, natural: Tensor, allowed: float) -> Tensor:
    """How far the rows' channel means are from natural ones, beyond this many deviations."""
    offset = _profiles(rows).mean(0) - _profiles(natural).mean(0)
    drift = offset.square().mean().sqrt() / _profiles(natural).var(0).mean().sqrt().clamp(min=1e-12)
    return offset * (1 - allowed / drift).clamp(min=0)


def _unusual(noise: Tensor, natural: Tensor) -> Tensor:
    """The part of it along which natural activations vary least, which the server has learned to make little of."""
    channels = natural.movedim(1, 0).flatten(1)
    axes = torch.linalg.eigh((channels @ channels.T).double()).eigenvectors  # In float32, low rank can fail on a GPU.
    quiet = axes[:, : math.ceil(QUIET_SHARE * len(channels))].to(noise.dtype)
    return (noise.movedim(1, -1) @ quiet @ quiet.T).movedim(-1, 1)
