"""The syntax tree of a selector, and its evaluation. None represents both SQL's NULL and its "unknown"."""

from typing import final

from zbroker.model.message import Message
from zbroker.model.selector.like import LikePattern
from zbroker.model.selector.operators import EQUAL, apply_arithmetic, compare_values, to_number


class ExpressionNode:
    """Base class of the nodes of a selector's syntax tree."""

    def __init__(self, children: list[ExpressionNode]) -> None:
        self.depth: int = 1
        self.depends_on_message: bool = False  # False if the envelope alone determines the value
        self.has_arithmetic: bool = False  # arithmetic can raise, so the order of evaluation matters
        self.node_count: int = 1
        self.cost_per_kib: int = 0  # microseconds per KiB of string operand, at worst
        for child in children:
            self.register_child(child)

    def register_child(self, child: ExpressionNode) -> None:
        self.node_count += child.node_count
        self.cost_per_kib += child.cost_per_kib
        self.depth = max(self.depth, child.depth + 1)
        self.depends_on_message = self.depends_on_message or child.depends_on_message
        self.has_arithmetic = self.has_arithmetic or child.has_arithmetic

    def evaluate(self, message: Message) -> object:
        raise NotImplementedError

    def get_signature(self) -> object:
        """Return a hashable value. Nodes with equal signatures have equal results for every message."""
        raise NotImplementedError


@final
class Constant(ExpressionNode):
    """A literal."""

    def __init__(self, value: object) -> None:
        super().__init__([])
        self.value = value

    def evaluate(self, message: Message) -> object:
        return self.value

    def get_signature(self) -> object:
        return ("constant", type(self.value), self.value)  # the type, because True == 1 == 1.0


@final
class UnaryMinus(ExpressionNode):
    """`-operand`."""

    def __init__(self, operand: ExpressionNode, convert_strings: bool) -> None:
        super().__init__([operand])
        self.operand = operand
        self._convert_strings = convert_strings
        self.has_arithmetic = True

    def evaluate(self, message: Message) -> object:
        number = to_number(self.operand.evaluate(message), self._convert_strings)
        return None if number is None else apply_arithmetic("-", 0, number, False)

    def get_signature(self) -> object:
        return ("negative", self.operand.get_signature(), self._convert_strings)


@final
class Arithmetic(ExpressionNode):
    """A binary `+`, `-`, `*`, `/` or `%`."""

    def __init__(self, operator: str, left: ExpressionNode, right: ExpressionNode, convert_strings: bool) -> None:
        super().__init__([left, right])
        self._operator = operator
        self.left = left
        self.right = right
        self._convert_strings = convert_strings
        self.has_arithmetic = True

    def evaluate(self, message: Message) -> object:
        left, right = self.left.evaluate(message), self.right.evaluate(message)
        return (
            None
            if left is None or right is None
            else apply_arithmetic(self._operator, left, right, self._convert_strings)
        )

    def get_signature(self) -> object:
        return (self._operator, self.left.get_signature(), self.right.get_signature(), self._convert_strings)


class Condition(ExpressionNode):
    """A node whose value is True, False or None."""


@final
class IsTrue(Condition):
    """An identifier that is used as a condition."""

    def __init__(self, operand: ExpressionNode) -> None:
        super().__init__([operand])
        self.operand = operand

    def evaluate(self, message: Message) -> object:
        value = self.operand.evaluate(message)
        return None if value is None else value is True

    def get_signature(self) -> object:
        return ("is true", self.operand.get_signature())


@final
class IsNull(Condition):
    """`operand IS NULL`."""

    def __init__(self, operand: ExpressionNode) -> None:
        super().__init__([operand])
        self.operand = operand

    def evaluate(self, message: Message) -> object:
        return self.operand.evaluate(message) is None

    def get_signature(self) -> object:
        return ("is null", self.operand.get_signature())


@final
class Not(Condition):
    """`NOT operand`, in three-valued logic."""

    def __init__(self, operand: ExpressionNode) -> None:
        super().__init__([operand])
        self.operand = operand

    def evaluate(self, message: Message) -> object:
        value = self.operand.evaluate(message)
        return None if value is None else value is False

    def get_signature(self) -> object:
        return ("not", self.operand.get_signature())


@final
class LogicalOp(Condition):
    """OR if `is_or`, and otherwise AND. A chain of one operator is a single node, so its length adds no depth."""

    def __init__(self, is_or: bool, terms: list[ExpressionNode]) -> None:
        super().__init__(terms)
        self.is_or = is_or
        self.terms = terms

    def append(self, term: ExpressionNode) -> None:
        self.register_child(term)
        self.terms.append(term)

    def evaluate(self, message: Message) -> object:
        has_unknown = False
        for term in self.terms:
            value = term.evaluate(message)
            if value is None:
                has_unknown = True
            elif (value is True) == self.is_or:
                return value
        return None if has_unknown else not self.is_or

    def get_signature(self) -> object:
        signatures = [term.get_signature() for term in self.list_flattened_terms()]
        if self.has_arithmetic:
            return ("logical", self.is_or, tuple(signatures))
        return ("logical", self.is_or, frozenset(signatures))

    def list_flattened_terms(self) -> list[ExpressionNode]:
        terms: list[ExpressionNode] = []
        for term in self.terms:
            if isinstance(term, LogicalOp) and term.is_or == self.is_or:
                terms += term.list_flattened_terms()
            else:
                terms.append(term)
        return terms


@final
class Comparison(Condition):
    """True if the ordering of `left` and `right` (LESS, EQUAL or GREATER) is in `ordering_mask`."""

    def __init__(self, ordering_mask: int, left: ExpressionNode, right: ExpressionNode, convert_strings: bool) -> None:
        super().__init__([left, right])
        self.ordering_mask = ordering_mask
        self.left = left
        self.right = right
        self._convert_strings = convert_strings

    def evaluate(self, message: Message) -> object:
        left, right = self.left.evaluate(message), self.right.evaluate(message)
        if right is None and self.ordering_mask == EQUAL:
            # SQL says unknown, but ActiveMQ reads this as `left IS NULL`, and existing selectors rely on it.
            return left is None
        if left is None or right is None:
            return None
        return compare_values(left, right, self._convert_strings) & self.ordering_mask != 0

    def get_signature(self) -> object:
        return (
            "comparison",
            self.ordering_mask,
            self.left.get_signature(),
            self.right.get_signature(),
            self._convert_strings,
        )


@final
class In(Condition):
    """`operand IN (members)`."""

    def __init__(self, operand: ExpressionNode, members: frozenset[str]) -> None:
        super().__init__([operand])
        self.operand = operand
        self.members = members

    def evaluate(self, message: Message) -> object:
        value = self.operand.evaluate(message)
        return value in self.members if isinstance(value, str) else None

    def get_signature(self) -> object:
        return ("in", self.operand.get_signature(), self.members)


@final
class Like(Condition):
    """`operand LIKE pattern`."""

    def __init__(self, operand: ExpressionNode, pattern: LikePattern) -> None:
        super().__init__([operand])
        self.operand = operand
        self._pattern = pattern
        self.node_count += pattern.step_count
        self.cost_per_kib += pattern.cost_per_kib

    def evaluate(self, message: Message) -> object:
        value = self.operand.evaluate(message)
        return None if value is None else isinstance(value, str) and self._pattern.matches(value)

    def get_signature(self) -> object:
        return ("like", self.operand.get_signature(), self._pattern.signature)
