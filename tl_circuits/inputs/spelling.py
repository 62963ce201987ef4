"""Which of a row's tokens spell some text."""

import re
from itertools import accumulate

from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.vocabulary import Vocabulary


class SpelledRow:
    """A row as bytes, since a token may hold only part of a character."""

    def __init__(self, vocabulary: Vocabulary, ids: list[int], row: int) -> None:
        if vocabulary.tokenizer is None:
            raise CircuitsError("This model has no tokenizer, so text can't name its positions. Give indices.")
        self.row = row
        self._pieces = [vocabulary.spelling(id) for id in ids]
        self._is_special = [id in vocabulary.special_ids for id in ids]
        self._starts = list(accumulate(map(len, self._pieces), initial=0))
        self.spelling = b"".join(self._pieces)

    def _touched(self, start: int, stop: int) -> list[int]:
        bounds = zip(self._starts, self._starts[1:], strict=False)
        return [place for place, (first, after) in enumerate(bounds) if first < stop and after > start]

    def _is_inside(self, place: int, start: int, stop: int) -> bool:
        return start <= self._starts[place] and self._starts[place + 1] <= stop

    def _matches(self, text: str) -> list[tuple[int, int]]:
        """Where the text starts and stops, each time. The letters of a special token's name are not text."""
        wanted = text.encode()
        starts = (match.start() for match in re.finditer(b"(?=" + re.escape(wanted) + b")", self.spelling))
        found = []
        for bounds in ((start, start + len(wanted)) for start in starts):
            special = [place for place in self._touched(*bounds) if self._is_special[place]]
            if all(self._is_inside(place, *bounds) for place in special):
                found.append(bounds)
        return found

    def _splits_a_word(self, at: int) -> bool:
        return at > 0 and at < len(self.spelling) and self.spelling[at - 1 : at + 1].isalnum()

    def tokens_of(self, text: str, name: str) -> list[int]:
        """The tokens that hold any of this text. It must be there once, or once as a whole word."""
        matches = self._matches(text) if text else []
        if len(matches) > 1:
            matches = [bounds for bounds in matches if not any(map(self._splits_a_word, bounds))] or matches
        if not matches:
            shown = self.spelling.decode("utf-8", "replace")[-200:]
            raise CircuitsError(f"{name} is {text!r}, which is not in row {self.row}: {shown!r}.")
        if len(matches) > 1:
            raise CircuitsError(
                f"{name} is {text!r}, which row {self.row} has {len(matches)} times. "
                "Give more of the text around it, or give its positions as numbers."
            )
        return self._touched(*matches[0])

    def tokens_within(self, text: str) -> list[int]:
        """The tokens that lie wholly inside this text, wherever it comes."""
        matches = self._matches(text)
        return [place for bounds in matches for place in self._touched(*bounds) if self._is_inside(place, *bounds)]
