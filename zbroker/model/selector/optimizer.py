"""Rewrites a selector's chains of equality tests as set lookups."""

from typing import Final, final

from zbroker.model.message import Message
from zbroker.model.selector.identifiers import Identifier
from zbroker.model.selector.literal_set import LiteralSet
from zbroker.model.selector.nodes import Comparison, Condition, Constant, ExpressionNode, LogicalOp, Not, UnaryMinus
from zbroker.model.selector.operators import EQUAL

_MIN_SET_SIZE: Final = 2


@final
class EqualsAny(Condition):
    """`identifier = a OR identifier = b OR ...`, for string and number literals."""

    def __init__(self, identifier: Identifier, literals: list[object], convert_strings: bool) -> None:
        super().__init__([identifier])
        self.identifier = identifier
        self.literals = literals
        self._literal_set = LiteralSet(literals, convert_strings)

    def evaluate(self, message: Message) -> object:
        value = self.identifier.evaluate(message)
        return None if value is None else self._literal_set.contains(value)


def match_equality(node: ExpressionNode) -> tuple[Identifier, object] | None:
    """Return the operands if `node` is `identifier = literal`, with a string or a number."""
    if not isinstance(node, Comparison) or node.ordering_mask != EQUAL:
        return None
    left, right = node.left, node.right
    if not isinstance(left, Identifier):
        return None
    if isinstance(right, Constant):
        return None if isinstance(right.value, bool) else (left, right.value)
    if isinstance(right, UnaryMinus) and isinstance(right.operand, Constant):
        magnitude = right.operand.value
        if isinstance(magnitude, (int, float)):
            return left, -magnitude
    return None


def optimize_node(node: ExpressionNode, convert_strings: bool) -> ExpressionNode:
    """Return a node with the same value as `node` for every message. It has no signature."""
    if isinstance(node, Not):
        return Not(optimize_node(node.operand, convert_strings))
    if not isinstance(node, LogicalOp):
        return node
    terms: list[ExpressionNode] = []
    reorderable_terms: list[ExpressionNode] = []
    for term in node.list_flattened_terms():
        # Arithmetic can fail the whole selector, so no term may move across it.
        if term.has_arithmetic and _match_set_member(term, node.is_or) is None:
            terms += _merge_equalities(reorderable_terms, node.is_or, convert_strings)
            terms.append(optimize_node(term, convert_strings))
            reorderable_terms = []
        else:
            reorderable_terms.append(term)
    terms += _merge_equalities(reorderable_terms, node.is_or, convert_strings)
    return terms[0] if len(terms) == 1 else LogicalOp(node.is_or, terms)


def _match_set_member(term: ExpressionNode, is_or: bool) -> tuple[Identifier, object] | None:
    """`=` terms of an OR form a set, and so do `<>` terms of an AND."""
    if is_or:
        return match_equality(term)
    return match_equality(term.operand) if isinstance(term, Not) else None


def _merge_equalities(terms: list[ExpressionNode], is_or: bool, convert_strings: bool) -> list[ExpressionNode]:
    members = [_match_set_member(term, is_or) for term in terms]
    literals_by_name: dict[str, list[object]] = {}
    for member in members:
        if member is not None:
            literals_by_name.setdefault(member[0].name, []).append(member[1])
    merged_terms: list[ExpressionNode] = []
    for term, member in zip(terms, members, strict=True):
        if member is None:
            merged_terms.append(optimize_node(term, convert_strings))
        elif member[0].name in literals_by_name:  # the first term of its identifier
            literals = literals_by_name.pop(member[0].name)
            if len(literals) < _MIN_SET_SIZE:
                merged_terms.append(term)
            else:
                lookup = EqualsAny(member[0], literals, convert_strings)
                merged_terms.append(lookup if is_or else Not(lookup))
    return merged_terms
