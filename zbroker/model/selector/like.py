"""LIKE patterns, matched in one pass over the text."""

from typing import Final, final

MAX_PATTERN_CHARACTERS: Final = 1024
# Microseconds per KiB of text, at worst.
_FIND_COST_PER_KIB: Final = 2
_SCAN_COST_PER_KIB: Final = 100


@final
class _PatternSegment:
    """The fixed-length part of a pattern between two `%`. None in `characters` stands for `_`."""

    def __init__(self, characters: list[str | None]) -> None:
        self.length = len(characters)
        self.has_wildcards = None in characters
        # The runs of literal characters, with their offsets.
        self.literals: list[tuple[int, str]] = []
        start = 0
        for end in range(self.length + 1):
            if end == self.length or characters[end] is None:
                if start < end:
                    self.literals.append((start, "".join([character or "" for character in characters[start:end]])))
                start = end + 1

    def matches_at(self, text: str, start: int) -> bool:
        """Whether the segment matches at `start`. `text` must have at least `length` characters from there."""
        for offset, literal in self.literals:  # noqa: SIM110 - a generator is slower
            if text[start + offset : start + offset + len(literal)] != literal:
                return False
        return True

    def find_match_end(self, text: str, start: int, stop: int) -> int:
        """Return the end index of the first match within text[start:stop], or -1."""
        # No match starts before each literal's next occurrence allows. That usually locates or excludes the match.
        for offset, literal in self.literals:
            start = text.find(literal, start + offset, stop) - offset
            if start < 0:
                return -1
        if start + self.length > stop:
            return -1
        if not self.has_wildcards or self.matches_at(text, start):
            return start + self.length
        return self._scan_text(text, start, stop)

    def _scan_text(self, text: str, start: int, stop: int) -> int:
        # Shift-and algorithm: bit i of `match_state` is set if the segment's first i + 1 characters end at `index`.
        character_masks: dict[str, int] = {}
        wildcard_mask = (1 << self.length) - 1
        for literal_offset, literal in self.literals:
            for offset, character in enumerate(literal):
                bit = 1 << (literal_offset + offset)
                character_masks[character] = character_masks.get(character, 0) | bit
                wildcard_mask ^= bit
        match_state = 0
        for index in range(start, stop):
            match_state = (match_state << 1 | 1) & (character_masks.get(text[index], 0) | wildcard_mask)
            if match_state >> (self.length - 1):
                return index + 1
        return -1


@final
class LikePattern:
    """A compiled LIKE pattern, which matches without backtracking."""

    def __init__(self, pattern: str, escape: str | None) -> None:
        segments: list[list[str | None]] = [[]]
        index = 0
        while index < len(pattern):
            character = pattern[index]
            index += 1
            # As in ActiveMQ, the escape character is an ordinary one unless something special follows it.
            if character == escape and index < len(pattern) and pattern[index] in ("%", "_", character):
                segments[-1].append(pattern[index])
                index += 1
            elif character == "%":
                segments.append([])
            else:
                segments[-1].append(None if character == "_" else character)
        # Independent of the choice of escape character.
        self.signature: object = tuple([tuple(characters) for characters in segments])
        self._first_segment = _PatternSegment(segments[0])
        self._middle_segments = [_PatternSegment(characters) for characters in segments[1:-1] if characters]
        self._last_segment = _PatternSegment(segments[-1]) if len(segments) > 1 else None
        # Such a pattern cannot use `str.find`, so the parser limits their number.
        self.requires_scan = any(segment.has_wildcards for segment in self._middle_segments)
        self.step_count = pattern.count("%") + pattern.count("_")  # bounds the number of literals to compare
        self.cost_per_kib = (
            _SCAN_COST_PER_KIB if self.requires_scan else _FIND_COST_PER_KIB if self._middle_segments else 0
        )

    def matches(self, text: str) -> bool:
        first, last = self._first_segment, self._last_segment
        if last is None:
            return len(text) == first.length and first.matches_at(text, 0)
        start, stop = first.length, len(text) - last.length
        if start > stop or not first.matches_at(text, 0) or not last.matches_at(text, stop):
            return False
        # The earliest match of each segment leaves the longest remainder, so backtracking is never needed.
        for segment in self._middle_segments:
            start = segment.find_match_end(text, start, stop)
            if start < 0:
                return False
        return True
