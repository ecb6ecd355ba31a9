"""Which of several folders serves each position: exactly in proportion, and as evenly spread as can be.

This is a released format (docs/format.md).
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from numbers import Real

from sharder.errors import UsageError
from sharder.units import divide_up


def whole_weights(weights: Sequence[object]) -> tuple[int, ...]:
    """Return the same proportions in lowest terms: 0.7 and 0.3 become 7 and 3."""
    if not all(map(_is_weight, weights)) or not any(weights):
        raise UsageError(
            "A mix needs a positive weight or 0 for each folder, and not 0 for all. A positive one must lie between "
            f"1e-9 and 1e18; got {list(weights)}."
        )
    fractions = [Fraction(str(weight)).limit_denominator(10**9) for weight in weights]
    scale = math.lcm(*(each.denominator for each in fractions))
    numbers = [int(each * scale) for each in fractions]
    if (total := sum(numbers) // math.gcd(*numbers)) >= 2**62:  # unrelated irrational weights
        return tuple(max(1, round(each / sum(fractions) * 10**12)) if each else 0 for each in fractions)
    return tuple(number * total // sum(numbers) for number in numbers)


def _is_weight(value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, Real):
        return False
    return float(value) == 0 or 1e-9 < float(value) < 1e18


def _counts(weights: Sequence[int], position: int) -> list[int]:
    """Count each folder's rows among the first `position`. Each takes its share of what earlier folders left."""
    served = []
    positions_left, weight_left = position, sum(weights)
    for weight in weights:
        share = divide_up(positions_left * weight, weight_left) if weight else 0
        served.append(share)
        positions_left -= share
        weight_left -= weight
    return served


@dataclass(frozen=True)
class Phase:
    """The weights from one position on."""

    position: int
    weights: tuple[int, ...]


class Schedule:
    """A run's weights over time. The first phase has those that it was opened with, even if they were changed at 0.

    Each phase takes its turns as if its weights had held from the start. If it began its pattern afresh, weights that
    change at every step would always round in favour of the first folder.
    """

    def __init__(self, phases: Sequence[Phase]) -> None:
        self.phases = tuple(phases)
        # For each phase and folder: the positions that it has really served, less those that these weights would give.
        self._leads = [[0] * len(phases[0].weights)]
        for before, phase in pairwise(phases):
            self._leads.append(_lead_after(self._leads[-1], before.weights, phase))

    def _number_at(self, position: int) -> int:
        return bisect_right(self.phases, position, key=lambda phase: phase.position) - 1

    def weights_at(self, position: int) -> tuple[int, ...]:
        return self.phases[self._number_at(position)].weights

    def counts(self, position: int) -> list[int]:
        """Return how many of the positions before this one each folder serves."""
        number = self._number_at(position)
        due = _counts(self.phases[number].weights, position)
        return [lead + count for lead, count in zip(self._leads[number], due, strict=True)]

    def turns(self, positions: range) -> list[int]:
        """Return the folder of each position."""
        found, before = [], self.counts(positions.start)
        for position in positions:
            after = self.counts(position + 1)
            found.append(next(at for at, count in enumerate(after) if count > before[at]))
            before = after
        return found

    def changed(self, position: int, weights: tuple[int, ...]) -> "Schedule":
        """Return a schedule that has these weights from this position on."""
        if weights == self.weights_at(position):
            return self
        earlier = [self.phases[0], *(phase for phase in self.phases[1:] if phase.position < position)]
        if earlier[-1].weights == weights:
            return Schedule(earlier)
        return Schedule([*earlier, Phase(position, weights)])

    def with_folders(self, num_folders: int) -> "Schedule":
        """Return a schedule for this many folders, in which the added ones have always had the weight 0."""
        zeros = (0,) * (num_folders - len(self.phases[0].weights))
        return Schedule([Phase(phase.position, phase.weights + zeros) for phase in self.phases])


def _lead_after(leads: list[int], weights_before: tuple[int, ...], phase: Phase) -> list[int]:
    by_old, by_new = _counts(weights_before, phase.position), _counts(phase.weights, phase.position)
    return [lead + old - new for lead, old, new in zip(leads, by_old, by_new, strict=True)]
