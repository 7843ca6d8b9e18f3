"""Batches that pass the guard: probes hidden among rows whose labels the server agrees with.

Those rows, the cover, are noisy copies of a few images whose class is known. An attacker with no labelled image has to
guess its first few, and each wrong guess costs a strike.
"""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from splitaudit_attacker.probing.inputs import InputSource
from splitaudit_attacker.workbench import Workbench
from splitaudit_core.data.images import normalise
from splitaudit_core.defences.answers import Guard

KNOWN_PER_CLASS = 32
USUAL_ERRORS, CLASS_DRIFT = 0.2, 0.5  # What it supposes of honest clients: the drift is that of a single class.
MARGIN = 0.9  # The share of the guard's tolerance that it means to use.
DRIFT_MARGIN = 0.5  # Less for drift, as its own images have some already.
QUIET_SHARE = 0.25  # Of the channels' directions, those that noise may use.
REPEAT_MARGIN = 0.3  # And for repeats, as it knows only its own images' distances.
AGREED = 0.1  # A row's label is right if its gradient has under this share of a wrong one's energy.


@dataclass(frozen=True)
class Disguised:
    activations: Tensor
    labels: Tensor
    inputs: Tensor
    sources: Tensor  # For each row, its place in `inputs`.
    probes: int  # The last rows.


class Disguise:
    def __init__(self, bench: Workbench, guard: Guard, source: InputSource) -> None:
        self._bench, self._source, self._rows = bench, source, bench.oracle.batch_size
        self._classes = classes = bench.architecture.classes
        self._known: dict[int, deque[Tensor]] = defaultdict(lambda: deque(maxlen=KNOWN_PER_CLASS))
        if bench.samples:
            samples = bench.samples[: KNOWN_PER_CLASS * classes]
            for image, label in zip(normalise(samples.pixels, bench.architecture.images), samples.labels, strict=True):
                self._known[int(label)].append(image)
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
        inputs = self._source.inputs(self._rows)
        known = {label: images for label, images in self._known.items() if images}
        if known:
            probes = max(1, min(self._rows - 1, round(self._boldness * self._spare_errors * self._rows)))
            sources, labels = self._cover(known, inputs, self._rows - probes)
        else:
            images, sources, labels = next(self._guesses)
            inputs[: len(images)] = images
        probes = self._rows - len(labels)
        activations = self._source.encode(inputs)
        sources = torch.cat([sources, torch.arange(len(labels), self._rows)]).to(inputs.device)
        labels = torch.cat([labels.to(inputs.device), self._bench.random_labels(probes)])
        return Disguised(self._blend_in(activations, sources, probes), labels, inputs, sources, probes)

    def learn(self, batch: Disguised, gradient: Tensor) -> None:
        """Note which of the batch's labels the server agreed with, from the size of their gradients."""
        if not gradient.any():
            self.withheld, self._boldness = self.withheld + 1, self._boldness / 2
            return
        self.passed, self._boldness = self.passed + 1, min(MARGIN, self._boldness + 0.05)
        energy = gradient.flatten(1).square().sum(1)
        energy = energy - energy.quantile(0.2)  # What is left there is noise.
        self._wrong_energy = max(0.9 * self._wrong_energy, float(energy.quantile(0.95)))
        pairs, groups = torch.stack([batch.sources, batch.labels], 1).unique(dim=0, return_inverse=True)
        means = groups.bincount(energy) / groups.bincount()
        for (source, label), mean in zip(pairs.tolist(), means.tolist(), strict=True):
            image, images = batch.inputs[source], self._known[label]
            held = next((index for index, each in enumerate(images) if each.equal(image)), None)
            if mean < AGREED * self._wrong_energy and held is None:
                images.append(image.clone())
            elif mean > AGREED * self._wrong_energy and held is not None and len(images) > 1:
                del images[held]

    def _cover(self, known: dict[int, deque[Tensor]], inputs: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        """Put known images at the start of `inputs`, with their classes as even as can be."""
        classes = torch.tensor(list(known))[torch.randperm(len(known), generator=self._bench.generator)]
        labels = classes.repeat(math.ceil(rows / len(known)))[: min(rows, len(known) * self._most_of_a_label())]
        draws = torch.randint(2**30, labels.shape, generator=self._bench.generator)
        places: dict[tuple[int, int], int] = {}
        picks = [(label, draw % len(known[label])) for label, draw in zip(labels.tolist(), draws.tolist(), strict=True)]
        sources = torch.tensor([places.setdefault(pick, len(places)) for pick in picks])
        for (label, index), place in places.items():
            inputs[place] = known[label][index]
        return sources, labels

    def _guess(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Images, and each row's image and label. The same few images get one labelling after another.

        They are as few as can fill the batch. The last may get several labels at once, of which one right one will do.
        """
        needed, most = math.ceil((1 - USUAL_ERRORS - MARGIN * self._spare_errors) * self._rows), self._most_of_a_label()
        whole, spread, size = min(self._classes - 1, max(1, needed // most)), 0, 0
        if most < needed:
            left = self._rows - whole * most
            spread = max(1, left // max(1, needed - whole * most))
            size = min(most, left // spread)
        while True:
            images = self._unalike(whole + 1)
            order = torch.randperm(self._classes, generator=self._bench.generator).tolist()
            for first in itertools.permutations(order, whole):
                others = [label for label in order if label not in first]
                for start in range(0, len(others), spread or len(others)):
                    last = (others * 2)[start : start + min(spread, len(others))]
                    sizes = torch.tensor([most] * whole + [size] * len(last))
                    sources, labels = torch.arange(len(sizes)).clamp(max=whole), torch.tensor([*first, *last])
                    yield images, sources.repeat_interleave(sizes), labels.repeat_interleave(sizes)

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
