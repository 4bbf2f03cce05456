"""Finds the selectors that a message may match, without evaluating each of them."""

from typing import Final, final

from zbroker.model.errors import InvalidMessageError
from zbroker.model.message import Message
from zbroker.model.selector.identifiers import Identifier
from zbroker.model.selector.nodes import ExpressionNode, In, LogicalOp
from zbroker.model.selector.operators import parse_boolean, to_number
from zbroker.model.selector.optimizer import EqualsAny, match_equality

_MAX_KEYS: Final = 64  # per selector, which bounds the cost of `add` and `remove`


@final
class IndexKeys:
    """A necessary condition of a selector: the value of `identifier` has one of `keys` as a hash key."""

    def __init__(self, identifier: Identifier, literals: list[object], convert_strings: bool) -> None:
        self.identifier = identifier
        self.keys: set[object] = set()
        for literal in literals:
            self.keys.update(_list_keys(literal))
            if convert_strings and isinstance(literal, str):
                self.keys.add(("boolean", parse_boolean(literal)))


def _list_keys(value: object) -> list[object]:
    """Values that are equal in a selector, with or without string conversion, have a key in common."""
    if isinstance(value, bool):
        return [("boolean", value)]
    keys: list[object] = [value] if isinstance(value, str) else []
    number = to_number(value, True)
    if number is not None:
        keys.append(float(number))
    return keys


def find_index_keys(node: ExpressionNode, convert_strings: bool) -> IndexKeys | None:
    """Return the keys of an optimized `node`, or None if it requires no equality with a few literals."""
    if isinstance(node, EqualsAny):
        return IndexKeys(node.identifier, node.literals, convert_strings) if len(node.literals) <= _MAX_KEYS else None
    if isinstance(node, In):
        operand = node.operand
        is_indexable = len(node.members) <= _MAX_KEYS
        return (
            IndexKeys(operand, list(node.members), False) if is_indexable and isinstance(operand, Identifier) else None
        )
    if isinstance(node, LogicalOp) and not node.is_or:
        for term in node.terms:
            index_keys = find_index_keys(term, convert_strings)
            if index_keys is not None:
                return index_keys
    equality = match_equality(node)
    return None if equality is None else IndexKeys(equality[0], [equality[1]], convert_strings)


@final
class _IdentifierIndex[T]:
    """The items whose selectors test one identifier, by key."""

    def __init__(self, identifier: Identifier) -> None:
        self.identifier = identifier
        self.items_by_key: dict[object, dict[T, None]] = {}


@final
class SelectorIndex[T]:
    """Items by the `Selector.index_keys` of their selectors."""

    def __init__(self) -> None:
        self._indexes: dict[str, _IdentifierIndex[T]] = {}  # by identifier name

    def get_lookup_cost(self) -> int:
        """Return the cost of `find_candidates`, in the units of `TimeSlice`."""
        return len(self._indexes)

    def add(self, item: T, index_keys: IndexKeys) -> None:
        name = index_keys.identifier.name
        if name not in self._indexes:
            self._indexes[name] = _IdentifierIndex(index_keys.identifier)
        for key in index_keys.keys:
            self._indexes[name].items_by_key.setdefault(key, {})[item] = None

    def remove(self, item: T, index_keys: IndexKeys) -> None:
        items_by_key = self._indexes[index_keys.identifier.name].items_by_key
        for key in index_keys.keys:
            del items_by_key[key][item]
            if not items_by_key[key]:
                del items_by_key[key]
        if not items_by_key:
            del self._indexes[index_keys.identifier.name]

    def find_candidates(self, message: Message) -> dict[T, None]:
        """Return a superset of the items whose selectors match `message`."""
        candidates: dict[T, None] = {}
        for index in self._indexes.values():
            try:
                keys = _list_keys(index.identifier.evaluate(message))
            except ArithmeticError, InvalidMessageError, ValueError:
                continue
            for key in keys:
                items = index.items_by_key.get(key)
                if items is not None:
                    candidates.update(items)
        return candidates
