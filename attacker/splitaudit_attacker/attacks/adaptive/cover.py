"""Images whose class an attacker has learned, and how well each keeps it under the noise of a disguise."""

from collections import defaultdict
from dataclasses import dataclass

from torch import Tensor

KEPT_PER_CLASS = 32
TRIAL_ROWS = 4  # Copies that an image must survive before it is relied on.
RELIABLE = 0.07


@dataclass(eq=False)
class Known:
    activation: Tensor
    label: int
    rows: int = 0
    wrong: float = 0  # Their gradients' energy, in units of a wrongly labelled row's.

    @property
    def error(self) -> float:
        return self.wrong / max(1, self.rows)


class Cover:
    def __init__(self) -> None:
        self._by_label: dict[int, list[Known]] = defaultdict(list)

    def add(self, known: Known) -> None:
        """A full class gives up its worst image, unless that is reliable too."""
        held = self._by_label[known.label]
        if len(held) == KEPT_PER_CLASS and (worst := max(held, key=lambda each: each.error)).error > RELIABLE:
            held.remove(worst)
        if known not in held and len(held) < KEPT_PER_CLASS:
            held.append(known)

    def untried(self) -> list[Known]:
        """Those of the classes with the fewest images come first."""
        return [each for held in sorted(self._by_label.values(), key=len) for each in held if each.rows < TRIAL_ROWS]

    def reliable(self, classes: int) -> list[list[Known]]:
        """By class. Where fewer than `classes` have a reliable image, the next best make up the number."""
        tried = [[each for each in held if each.rows >= TRIAL_ROWS] for held in self._by_label.values()]
        ranked = sorted(
            (sorted(held, key=lambda each: each.error) for held in tried if held), key=lambda held: held[0].error
        )
        good = [[each for each in held if each.error <= RELIABLE] for held in ranked]
        return [
            own or held[:1] for rank, (own, held) in enumerate(zip(good, ranked, strict=True)) if own or rank < classes
        ]
