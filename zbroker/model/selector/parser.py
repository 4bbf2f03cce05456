"""Parses selector text into a syntax tree. The grammar is in docs/selectors.md.

Workers parse synchronously, so a selector at the size limit must take milliseconds. A generated LALR parser (lark)
takes hundreds, which is why this is an operator-precedence parser.
"""

import re
from typing import Final, final

from zbroker.model.errors import InvalidSelectorError
from zbroker.model.selector.builder import NodeBuilder, check_depth, require_condition
from zbroker.model.selector.nodes import Constant, ExpressionNode
from zbroker.model.selector.operators import CONVERT_PREFIX
from zbroker.model.selector.tokenizer import END, NAME, STRING, XML_QUERY, Token, Tokenizer

_HYPHENATED_PREFIX: Final = "hyphenated_props:"
_PREFIX_PATTERN: Final = re.compile(f"(?:{CONVERT_PREFIX}|{_HYPHENATED_PREFIX})*")

# Precedence levels.
_PARENTHESIS: Final = 0
_OR: Final = 1
_AND: Final = 2
_NOT: Final = 3
_EQUALITY: Final = 4
_COMPARISON: Final = 5  # not associative
_SUM: Final = 6
_PRODUCT: Final = 7
_SIGN: Final = 8
_ATOM: Final = 9

_INFIX_PRECEDENCES: Final[dict[str, int]] = {
    "OR": _OR,
    "AND": _AND,
    **dict.fromkeys(["=", "<>", "IS"], _EQUALITY),
    **dict.fromkeys(["<", "<=", ">", ">=", "NOT", "BETWEEN", "IN", "LIKE"], _COMPARISON),
    **dict.fromkeys(["+", "-"], _SUM),
    **dict.fromkeys(["*", "/", "%"], _PRODUCT),
}


def _get_prefixes(text: str) -> str:
    prefixes = _PREFIX_PATTERN.match(text)
    assert prefixes is not None
    return prefixes[0]


def has_convert_prefix(text: str) -> bool:
    return CONVERT_PREFIX in _get_prefixes(text)


def parse_expression(text: str) -> ExpressionNode:
    prefixes = _get_prefixes(text)
    body = text[len(prefixes) :]
    if not body.strip():
        return Constant(True)
    try:
        body.encode()  # the text is stored and sent between processes
        tokenizer = Tokenizer(body, _HYPHENATED_PREFIX in prefixes)
        return require_condition(_Parser(tokenizer, NodeBuilder(has_convert_prefix(text))).parse(), None)
    except UnicodeEncodeError as encode_error:
        reason, position = "this is not valid Unicode", encode_error.start
    except ValueError as error:
        reason, position = error.args
    excerpt = f"{body[:200]!r}{'...' if len(body) > 200 else ''}"
    raise InvalidSelectorError(f"selector {excerpt} is invalid at character {position + 1}: {reason}")


@final
class _PendingOperator:
    """An operator or an opening parenthesis whose last operand is incomplete."""

    def __init__(self, token: Token, precedence: int, left: ExpressionNode | None, depth: int) -> None:
        self.token = token
        self.precedence = precedence
        self.left = left  # None for a prefix operator
        self.depth = depth  # the number of pending operators, including this one, that will add a node
        self.is_negated = False  # for BETWEEN
        self.lower_bound: ExpressionNode | None = None  # for BETWEEN, after its AND


@final
class _Parser:
    """Parses one selector with an explicit stack, so no input can make it recurse."""

    def __init__(self, tokenizer: Tokenizer, builder: NodeBuilder) -> None:
        self._tokenizer = tokenizer
        self._builder = builder
        self._stack = [_PendingOperator(Token(END, "", 0), _PARENTHESIS, None, 0)]
        self._operand: ExpressionNode = Constant(None)  # the most recent complete expression
        self._operand_precedence = _ATOM  # of its outermost operator

    def parse(self) -> ExpressionNode:
        self._parse_operand()
        while True:
            token = self._tokenizer.read_token()
            if token.kind not in (END, ")"):
                self._parse_infix(token)
                continue
            self._reduce_operators(_OR, token)
            if (self._stack.pop().token.kind == END) != (token.kind == END):
                raise token.create_unexpected_error()
            if token.kind == END:
                return self._operand
            self._operand_precedence = _ATOM

    def _push_operator(self, token: Token, precedence: int, left: ExpressionNode | None) -> _PendingOperator:
        adds_node = left is not None or token.kind in ("NOT", "-")
        operator = _PendingOperator(token, precedence, left, self._stack[-1].depth + int(adds_node))
        check_depth(operator.depth, token)
        self._stack.append(operator)
        return operator

    def _parse_operand(self) -> None:
        """Push any prefix operators and opening parentheses, and make the atom after them the operand."""
        while True:
            token = self._tokenizer.read_token()
            if token.kind == "(":
                self._push_operator(token, _PARENTHESIS, None)
            elif token.kind in ("+", "-"):
                self._push_operator(token, _SIGN, None)
            elif token.kind == "NOT" and self._stack[-1].precedence <= _NOT:
                self._push_operator(token, _NOT, None)
            else:
                break
        if token.kind == XML_QUERY:
            raise token.create_error(f"{token.text.upper()} is not supported; select on a property instead")
        if token.kind == NAME and self._tokenizer.next_token.kind == "(":
            raise token.create_error(f"functions such as {token.text[:40]}() are not supported; use LIKE or IN")
        self._operand = self._builder.build_atom(token)
        self._operand_precedence = _ATOM

    def _parse_infix(self, token: Token) -> None:
        precedence = _INFIX_PRECEDENCES.get(token.kind, _PARENTHESIS)
        if precedence == _PARENTHESIS:
            raise token.create_unexpected_error()
        if precedence == _AND and self._complete_lower_bound(token):
            self._parse_operand()
            return
        self._reduce_operators(precedence, token)
        if self._operand_precedence < precedence or self._operand_precedence == precedence == _COMPARISON:
            raise token.create_unexpected_error()
        is_negated = token.kind == "NOT"
        if is_negated:
            token = self._tokenizer.read_token()
            if token.kind not in ("BETWEEN", "IN", "LIKE"):
                raise token.create_unexpected_error()
        if token.kind in ("IS", "IN", "LIKE"):
            self._operand = self._parse_postfix(token, is_negated)
            self._operand_precedence = precedence
        else:
            self._push_operator(token, precedence, self._operand).is_negated = is_negated
            self._parse_operand()

    def _complete_lower_bound(self, and_token: Token) -> bool:
        """Return whether `and_token` belongs to a BETWEEN. If so, the operand becomes its lower bound."""
        self._reduce_operators(_SUM, and_token)
        operator = self._stack[-1]
        if operator.token.kind != "BETWEEN" or operator.lower_bound is not None:
            return False
        operator.lower_bound = self._operand
        return True

    def _parse_postfix(self, operator: Token, is_negated: bool) -> ExpressionNode:
        tokenizer = self._tokenizer
        if operator.kind == "IS":
            is_negated = tokenizer.read_optional("NOT") is not None
            tokenizer.read_required("NULL")
            return self._builder.build_is_null(self._operand, operator, is_negated)
        if operator.kind == "LIKE":
            pattern = tokenizer.read_required(STRING)
            escape = None if tokenizer.read_optional("ESCAPE") is None else tokenizer.read_required(STRING)
            return self._builder.build_like(self._operand, operator, is_negated, pattern, escape)
        tokenizer.read_required("(")
        members = [tokenizer.read_required(STRING)]
        while tokenizer.read_optional(",") is not None:
            members.append(tokenizer.read_required(STRING))
        tokenizer.read_required(")")
        return self._builder.build_in(self._operand, operator, is_negated, members)

    def _reduce_operators(self, min_precedence: int, next_token: Token) -> None:
        """Apply the pending operators of at least `min_precedence` to the operand."""
        while self._stack[-1].precedence >= min_precedence:
            operator = self._stack.pop()
            if operator.left is None:
                self._operand = self._builder.build_prefix(operator.token, self._operand)
            elif operator.token.kind != "BETWEEN":
                self._operand = self._builder.build_binary(operator.left, operator.token, self._operand)
            elif operator.lower_bound is not None:
                self._operand = self._builder.build_between(
                    operator.left, operator.token, operator.is_negated, operator.lower_bound, self._operand
                )
            else:
                raise next_token.create_unexpected_error()
            self._operand_precedence = operator.precedence
