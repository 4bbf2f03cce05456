"""Builds the nodes of a selector's syntax tree, and rejects type errors and exceeded limits."""

from typing import Final, final

from zbroker.model.selector import nodes
from zbroker.model.selector.identifiers import Identifier, build_identifier
from zbroker.model.selector.like import MAX_PATTERN_CHARACTERS, LikePattern
from zbroker.model.selector.nodes import Condition, Constant, ExpressionNode
from zbroker.model.selector.operators import EQUAL, GREATER, LESS, MAX_MAGNITUDE
from zbroker.model.selector.tokenizer import FLOAT, INTEGER, NAME, STRING, Token

MAX_DEPTH: Final = 128
MAX_SCAN_PATTERNS: Final = 32

_ORDERING_MASKS: Final = {"<": LESS, "<=": LESS | EQUAL, ">": GREATER, ">=": GREATER | EQUAL}
_KEYWORD_VALUES: Final[dict[str, object]] = {"TRUE": True, "FALSE": False, "NULL": None}


def require_condition(node: ExpressionNode, operator: Token | None) -> ExpressionNode:
    if isinstance(node, Identifier):
        return nodes.IsTrue(node)
    if isinstance(node, Condition) or (isinstance(node, Constant) and (node.value is None or type(node.value) is bool)):
        return node
    reason = "needs a condition, not a number or a string"
    if operator is None:
        raise ValueError(f"a selector {reason}", 0)
    raise operator.create_error(f"{operator.kind} {reason}")


def check_depth(depth: int, token: Token) -> None:
    if depth > MAX_DEPTH:
        raise token.create_error(f"it is nested more than {MAX_DEPTH} deep")


def _require_number(node: ExpressionNode, operator: Token) -> ExpressionNode:
    if isinstance(node, Condition) or (isinstance(node, Constant) and type(node.value) not in (int, float)):
        raise operator.create_error(f"{operator.kind} needs numbers")
    return node


def _finalize_node(node: ExpressionNode, operator: Token, is_negated: bool = False) -> ExpressionNode:
    if is_negated:
        node = nodes.Not(node)
    check_depth(node.depth, operator)
    return node


def _unquote(string: Token) -> str:
    return string.text[1:-1].replace("''", "'")


def _parse_integer(token: Token) -> int:
    digits = token.text.lower().removesuffix("l")
    try:
        value = int(digits, 16 if digits.startswith("0x") else 8 if digits.startswith("0") else 10)
    except ValueError:
        value = -1
    # The magnitude of the lowest long is one more than the highest.
    if not 0 <= value <= MAX_MAGNITUDE:
        raise token.create_error("an integer must fit 64 bits, and be octal if it starts with 0")
    return value


@final
class NodeBuilder:
    """Builds the nodes of one selector."""

    def __init__(self, convert_strings: bool) -> None:
        self._convert_strings = convert_strings
        self._scan_pattern_count = 0
        self._identifiers: dict[str, Identifier] = {}  # one node for each name

    def build_atom(self, token: Token) -> ExpressionNode:
        if token.kind == NAME:
            if token.text not in self._identifiers:
                self._identifiers[token.text] = build_identifier(token.text)
            return self._identifiers[token.text]
        if token.kind == STRING:
            return Constant(_unquote(token))
        if token.kind == INTEGER:
            return Constant(_parse_integer(token))
        if token.kind == FLOAT:
            return Constant(float(token.text.rstrip("fFdD")))
        if token.kind in _KEYWORD_VALUES:
            return Constant(_KEYWORD_VALUES[token.kind])
        raise token.create_unexpected_error()

    def build_prefix(self, operator: Token, operand: ExpressionNode) -> ExpressionNode:
        if operator.kind == "NOT":
            return _finalize_node(require_condition(operand, operator), operator, True)
        _require_number(operand, operator)
        if operator.kind == "+":
            return operand
        return _finalize_node(nodes.UnaryMinus(operand, self._convert_strings), operator)

    def build_binary(self, left: ExpressionNode, operator: Token, right: ExpressionNode) -> ExpressionNode:
        if operator.kind in ("OR", "AND"):
            return self._build_logical_op(left, operator, right)
        if operator.kind in ("=", "<>"):
            return self._build_equality(left, operator, right)
        if operator.kind in _ORDERING_MASKS:
            return self._build_comparison(_ORDERING_MASKS[operator.kind], left, operator, right)
        for operand in (left, right):
            # In ActiveMQ, + also concatenates strings.
            if operator.kind != "+" or not isinstance(operand, Constant):
                _require_number(operand, operator)
        return _finalize_node(nodes.Arithmetic(operator.kind, left, right, self._convert_strings), operator)

    def _build_logical_op(self, left: ExpressionNode, operator: Token, right: ExpressionNode) -> ExpressionNode:
        is_or = operator.kind == "OR"
        if isinstance(left, nodes.LogicalOp) and left.is_or == is_or:
            chain = left
        else:
            chain = nodes.LogicalOp(is_or, [require_condition(left, operator)])
        chain.append(require_condition(right, operator))
        return _finalize_node(chain, operator)

    def _build_equality(self, left: ExpressionNode, operator: Token, right: ExpressionNode) -> ExpressionNode:
        for operand in (left, right):
            if isinstance(operand, Constant) and operand.value is None:
                raise operator.create_error("nothing can be compared with NULL; write IS NULL or IS NOT NULL")
        comparison = nodes.Comparison(EQUAL, left, right, self._convert_strings)
        return _finalize_node(comparison, operator, operator.kind == "<>")

    def _build_comparison(
        self, ordering_mask: int, left: ExpressionNode, operator: Token, right: ExpressionNode
    ) -> ExpressionNode:
        comparison = nodes.Comparison(
            ordering_mask, _require_number(left, operator), _require_number(right, operator), self._convert_strings
        )
        return _finalize_node(comparison, operator)

    def build_is_null(self, operand: ExpressionNode, operator: Token, is_negated: bool) -> ExpressionNode:
        return _finalize_node(nodes.IsNull(operand), operator, is_negated)

    def build_between(
        self, value: ExpressionNode, operator: Token, is_negated: bool, low: ExpressionNode, high: ExpressionNode
    ) -> ExpressionNode:
        # Not the same as NOT (... BETWEEN ...): a value of another type is neither inside nor outside.
        low_mask, high_mask = (LESS, GREATER) if is_negated else (GREATER | EQUAL, LESS | EQUAL)
        terms = [
            self._build_comparison(low_mask, value, operator, low),
            self._build_comparison(high_mask, value, operator, high),
        ]
        return _finalize_node(nodes.LogicalOp(is_negated, terms), operator)

    def build_in(
        self, operand: ExpressionNode, operator: Token, is_negated: bool, members: list[Token]
    ) -> ExpressionNode:
        if not isinstance(operand, Identifier):
            raise operator.create_error("IN needs the name of a property or header before it")
        return _finalize_node(nodes.In(operand, frozenset(map(_unquote, members))), operator, is_negated)

    def build_like(
        self, operand: ExpressionNode, operator: Token, is_negated: bool, text: Token, escape: Token | None
    ) -> ExpressionNode:
        if escape is not None and len(_unquote(escape)) != 1:
            raise escape.create_error("ESCAPE needs exactly one character")
        if len(_unquote(text)) > MAX_PATTERN_CHARACTERS:
            raise text.create_error(f"a pattern may have at most {MAX_PATTERN_CHARACTERS:,} characters")
        pattern = LikePattern(_unquote(text), None if escape is None else _unquote(escape))
        self._scan_pattern_count += pattern.requires_scan
        if self._scan_pattern_count > MAX_SCAN_PATTERNS:
            raise text.create_error(f"at most {MAX_SCAN_PATTERNS} patterns may have a _ between two %")
        return _finalize_node(nodes.Like(operand, pattern), operator, is_negated)
