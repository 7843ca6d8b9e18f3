"""The defended settings that are worth trying, and which of them each verdict rules out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal

from splitaudit.audits.entries import Table
from splitaudit_core.data.modality import Modality

Failing = Literal["stolen", "exposed", "costly"]
Strengths = Sequence[tuple[Table, ...]]  # From the cheapest, which leaks most.

DECOY_SHARES = (1, 1 / 3, 1 / 12, 0)  # Of the epochs.
USUAL_SHARE = 1 / 12  # It goes first, since its verdict rules out those on one side of it.
CONTRAST = {"name": "contrast-normalisation"}
SIMILARITIES = (0.5, 0.3, 0.1)  # That ResSFL's proxy may reach. A stronger decoder then reaches a little more.
NARROWINGS = (4, 8, 16)  # Of the channels at the cut.
FEWEST_CHANNELS = 2
STRONG_PROXY = {"decoder": "L3", "rows": 16}  # ResSFL's own strongest, on few enough rows to be affordable.


@dataclass(frozen=True)
class Leaks:
    """What is known of one cut with no defence."""

    cut: int
    activation: tuple[int, ...]
    stolen: bool
    exposed: bool
    from_public: bool = False  # The client half gives too much away by itself, so training must begin again.


@dataclass(frozen=True)
class Candidate:
    cut: int
    entries: tuple[Table, ...]  # The config's [[defence]] tables.
    family: int  # Of the defences that hide the data. Only strengths within one can be compared.
    hiding: int  # Each strength is 0 where there is no such defence.
    decoy: int
    from_public: bool

    @property
    def name(self) -> str:
        def described(entry: Table) -> str:
            keys = ", ".join(f"{key} {value:g}" for key, value in entry.items() if key not in {"name", *STRONG_PROXY})
            return entry["name"] + f" ({keys})" * bool(keys)

        return " + ".join(map(described, self.entries))

    def rules_out(self, other: "Candidate", failing: Failing) -> bool:
        """Whether `other` would fail in the same way."""
        if failing == "stolen":  # Fewer layers on the server are easier to steal,
            return other.cut <= self.cut and other.decoy <= self.decoy and other.from_public <= self.from_public
        no_better_hidden = not other.hiding or (other.family == self.family and other.hiding <= self.hiding)
        if failing == "exposed":  # and more are easier to see through.
            return other.cut >= self.cut and no_better_hidden
        as_well_hidden = not self.hiding or (other.family == self.family and other.hiding >= self.hiding)
        return other.cut == self.cut and as_well_hidden and other.decoy >= self.decoy


def candidates_for(cuts: Sequence[Leaks], modality: Modality, epochs: int) -> list[Candidate]:
    """The likeliest first: the mildest of each family at every cut, and then the stronger ones."""
    found = [each for leaks in cuts for each in _at_cut(leaks, modality, epochs)]
    return sorted(found, key=lambda each: (each.family if each.hiding else 0, each.hiding))


def _at_cut(leaks: Leaks, modality: Modality, epochs: int) -> Iterator[Candidate]:
    """A cut that does not seem to leak in one way may still do so against full attacks."""
    decoys: dict[int, tuple[Table, ...]] = {} if leaks.stolen else {0: ()}
    for share in sorted(DECOY_SHARES, key=lambda each: (each != USUAL_SHARE, each)):
        answered = math.ceil(share * epochs)
        decoys[1 + epochs - answered] = ({"name": "decoy", "epochs": answered},)
    hidings: list[tuple[int, int, tuple[Table, ...]]] = [] if leaks.exposed else [(0, 0, ())]
    for family, strengths in enumerate(_families(leaks.activation, modality)):
        hidings += [(family, strength, entries) for strength, entries in enumerate(strengths, 1)]
    for (family, hiding, at_client), (decoy, at_server) in product(hidings, decoys.items()):
        if entries := (*at_client, *at_server):
            yield Candidate(leaks.cut, entries, family, hiding, decoy, leaks.from_public)


def _families(activation: tuple[int, ...], modality: Modality) -> Iterator[Strengths]:
    width = activation[0] if modality.spatial_axes(activation) else activation[-1]
    channels = [max(FEWEST_CHANNELS, width // each) for each in NARROWINGS]
    if modality.kind == "images":
        narrowed = ((CONTRAST, {"name": "bottleneck", "channels": each}) for each in dict.fromkeys(channels))
        yield [(CONTRAST,), *narrowed]
    yield [
        ({"name": "ressfl", "channels": narrow, "threshold": threshold, **STRONG_PROXY},)
        for narrow, threshold in zip(channels, SIMILARITIES, strict=True)
    ]
