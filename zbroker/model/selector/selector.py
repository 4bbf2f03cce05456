"""Parsed selectors and their cache."""

from typing import Final, final

from zbroker.model.errors import InvalidMessageError, InvalidSelectorError
from zbroker.model.message import Envelope, Message
from zbroker.model.selector.index import IndexKeys, find_index_keys
from zbroker.model.selector.optimizer import optimize_node
from zbroker.model.selector.parser import has_convert_prefix, parse_expression
from zbroker.util.bounded_cache import BoundedCache

MAX_SELECTOR_CHARACTERS: Final = 65_536
# The entry count is bounded too, because a cached selector retains the last envelope that it evaluated.
_MAX_CACHE_ENTRIES: Final = 256
_MAX_CACHE_CHARACTERS: Final = 4 * MAX_SELECTOR_CHARACTERS
_MIN_ENTRY_CHARACTERS: Final = _MAX_CACHE_CHARACTERS // _MAX_CACHE_ENTRIES
_NODES_PER_COST_UNIT: Final = 8
_BYTES_PER_CHARACTER: Final = 32  # of the syntax tree, typically


@final
class Selector:
    """A JMS selector that can be evaluated against messages. Create one with `parse_selector`."""

    def __init__(self, text: str) -> None:
        self.text = text  # with its prefixes, so that parsing it again gives the same meaning
        convert_strings = has_convert_prefix(text)
        self._root = optimize_node(parse_expression(text), convert_strings)
        self.index_keys: IndexKeys | None = find_index_keys(self._root, convert_strings)  # for `SelectorIndex`
        self._base_cost = 1 + self._root.node_count // _NODES_PER_COST_UNIT
        self._last_envelope: Envelope | None = None
        self._last_result = False

    def matches(self, message: Message) -> bool:
        """Never raises: a message on which the selector cannot be evaluated does not match."""
        if message.envelope is self._last_envelope:
            return self._last_result
        try:
            is_match = self._root.evaluate(message) is True
        except ArithmeticError, InvalidMessageError, ValueError:
            is_match = False
        if not self._root.depends_on_message:
            self._last_envelope = message.envelope
            self._last_result = is_match
        return is_match

    def estimate_cost(self, message: Message) -> int:
        """Return the worst-case cost of the next `matches(message)`, in the units of `TimeSlice`."""
        if message.envelope is self._last_envelope:
            return 1
        size_bytes: int = message.envelope.get_size_bytes()
        # Decoding the properties takes about one unit for 64 bytes.
        return self._base_cost + (size_bytes * (16 + self._root.cost_per_kib) >> 10)

    def estimate_size_bytes(self) -> int:
        return _BYTES_PER_CHARACTER * len(self.text)

    def is_equivalent(self, other: Selector) -> bool:
        """Whether the two differ only in syntax: whitespace, case of keywords, parentheses, order of terms."""
        if self.text == other.text:
            return True
        return parse_expression(self.text).get_signature() == parse_expression(other.text).get_signature()

    def __repr__(self) -> str:
        return f"Selector({self.text!r})"


_selector_cache: Final[BoundedCache[str, Selector]] = BoundedCache(_MAX_CACHE_CHARACTERS)


def parse_selector(text: str) -> Selector:
    """Raises InvalidSelectorError. A blank selector matches every message."""
    selector = _selector_cache.get(text)
    if selector is None:
        if len(text) > MAX_SELECTOR_CHARACTERS:
            raise InvalidSelectorError(
                f"selector {text[:80]!r}... has {len(text):,} characters; the limit is {MAX_SELECTOR_CHARACTERS:,}"
            )
        selector = Selector(text)
        _selector_cache.put(text, selector, max(len(text), _MIN_ENTRY_CHARACTERS))
    return selector
