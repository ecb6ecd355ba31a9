"""Which of several folders serves each position: exactly in proportion, and as evenly spread as can be.

This is a released format (docs/format.md).
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from numbers import Real

from sharder.errors import UsageError


def whole_weights(weights: Sequence[object]) -> list[int]:
    """The same proportions in lowest terms: 0.7 and 0.3 become 7 and 3."""
    if not weights or not all(isinstance(each, Real) and 1e-9 < float(each) < 1e18 for each in weights):
        raise UsageError(f"A mix needs a positive weight for each folder; got {list(weights)}.")
    fractions = [Fraction(str(weight)).limit_denominator(10**9) for weight in weights]
    scale = math.lcm(*(each.denominator for each in fractions))
    numbers = [int(each * scale) for each in fractions]
    if (total := sum(numbers) // math.gcd(*numbers)) >= 2**62:  # unrelated irrational weights
        return [max(1, round(each / sum(fractions) * 10**12)) for each in fractions]
    return [number * total // sum(numbers) for number in numbers]


def counts(weights: Sequence[int], position: int) -> list[int]:
    """How many of the first `position` positions each folder serves. Each takes its share of what those before left."""
    served = []
    positions_left, weight_left = position, sum(weights)
    for weight in weights:
        share = -(-positions_left * weight // weight_left)  # rounded up
        served.append(share)
        positions_left -= share
        weight_left -= weight
    return served


def turns(weights: Sequence[int], positions: range) -> list[int]:
    """The folder of each position."""
    found, before = [], counts(weights, positions.start)
    for position in positions:
        after = counts(weights, position + 1)
        found.append(next(at for at, count in enumerate(after) if count > before[at]))
        before = after
    return found
