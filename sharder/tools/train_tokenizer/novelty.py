"""How many new words a text brings. The trainer's memory and merging time grow with those, and not with its size."""

import regex

_PROBED_IN_FULL_BYTES = 1_000_000
_PROBED_ONE_IN = 256  # of the text after that
_MOST_WORDS = 1_000_000
_MEMORY_BYTES = 48_000  # of probed text, over which the share of new words is averaged


class Novelty:
    """Estimates the bytes of new words that each byte of text brings, from a small probe of it."""

    def __init__(self, pattern: str) -> None:
        self._pattern = regex.compile(pattern)
        self._words: set[str] = set()
        self._probed_bytes = 0
        self._unprobed_bytes = 0  # that no probed passage stands for yet
        self._share_in_probe = 1.0

    def see(self, passages: list[bytes]) -> None:
        self._unprobed_bytes += sum(map(len, passages))
        for passage in passages:
            stands_for = _PROBED_ONE_IN * len(passage)
            if self._probed_bytes > _PROBED_IN_FULL_BYTES and self._unprobed_bytes < stands_for:
                return
            self._probed_bytes += len(passage)
            self._unprobed_bytes = max(0, self._unprobed_bytes - stands_for)
            self._probe(passage)

    def _probe(self, passage: bytes) -> None:
        new_words = set(self._pattern.findall(passage.decode())) - self._words
        if len(self._words) < _MOST_WORDS:
            self._words |= new_words
        share = len("".join(new_words).encode()) / len(passage)
        weight = len(passage) / (len(passage) + _MEMORY_BYTES)
        self._share_in_probe += weight * (share - self._share_in_probe)

    @property
    def rate(self) -> float:
        """For the text at hand.

        The trainer has seen hundreds of times more than the probe, so far fewer of a language's words are new to it,
        while all of random text still is. The exponent is fitted to those two ends.
        """
        return float(max(self._share_in_probe, 0.01) ** 1.8)

    @property
    def later_rate(self) -> float:
        """For the text to come: a language runs out of new words, and random text does not."""
        return float(self.rate**1.35)
