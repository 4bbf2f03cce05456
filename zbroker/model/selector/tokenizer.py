"""Splits selector text into tokens."""

import re
from typing import Final, final

# Token kinds. A keyword or an operator is its own kind, in upper case.
NAME: Final = "name"
STRING: Final = "string"
INTEGER: Final = "integer"
FLOAT: Final = "float"
XML_QUERY: Final = "xml_query"
END: Final = "end"

_KEYWORDS: Final = frozenset(["OR", "AND", "NOT", "IS", "IN", "BETWEEN", "LIKE", "ESCAPE", "TRUE", "FALSE", "NULL"])
_HINTS: Final = {'"': "; put strings in single quotes", "!": "; write <> or NOT", "&": "; write AND", "|": "; write OR"}


def _compile_token_pattern(extra_name_characters: str) -> re.Pattern[str]:
    # Without a line end, `--` is two signs. The bound keeps the search for one from being quadratic.
    return re.compile(
        r"(?:\s++|--[^\r\n]{0,1000}+[\r\n]|/\*.*?\*/)*+(?:"
        r"(?P<operator><>|[<>]=?|[=+\-*%(),]|/(?!\*))"
        r"|(?P<xml_query>(?:XPATH|XQUERY)(?=\s*'))"
        rf"|(?P<name>(?:[^\W\d]|\$)[\w${extra_name_characters}]*+)"
        r"|(?P<string>'[^']*+(?:''[^']*+)*+')"
        r"|(?P<float>(?:[0-9]++\.[0-9]*+|\.[0-9]++)(?:e[+-]?[0-9]++)?[fd]?|[0-9]++(?:e[+-]?[0-9]++[fd]?|[fd]))"
        r"|(?P<integer>(?:0x[0-9a-f]++|[0-9]++)l?)"
        r"|(?P<end>\Z)|(?P<invalid>.))",
        re.IGNORECASE | re.DOTALL,
    )


_TOKEN_PATTERN: Final = _compile_token_pattern("")
_HYPHENATED_TOKEN_PATTERN: Final = _compile_token_pattern("-")


@final
class Token:
    """A keyword, operator, name or literal, and its offset in the selector."""

    def __init__(self, kind: str, text: str, position: int) -> None:
        self.kind = kind
        self.text = text
        self.position = position

    def create_error(self, reason: str) -> ValueError:
        """Return an error with the arguments (reason, position), which `parse_expression` reports."""
        return ValueError(reason, self.position)

    def create_unexpected_error(self, hint: str = "") -> ValueError:
        if self.kind == END:
            return self.create_error("unexpected end of input")
        if self.kind == "invalid" and self.text in ("'", "/"):
            return self.create_error("this string or comment is never closed")
        return self.create_error(f"unexpected {self.text[:40]!r}{_HINTS.get(self.text, hint)}")


@final
class Tokenizer:
    """A stream of tokens, with `next_token` as one token of lookahead."""

    def __init__(self, text: str, allow_hyphens: bool) -> None:
        self._text = text
        self._match_token = (_HYPHENATED_TOKEN_PATTERN if allow_hyphens else _TOKEN_PATTERN).match
        self.next_token = self._scan_token(0)

    def read_token(self) -> Token:
        token = self.next_token
        self.next_token = self._scan_token(token.position + len(token.text))
        return token

    def read_optional(self, kind: str) -> Token | None:
        return self.read_token() if self.next_token.kind == kind else None

    def read_required(self, kind: str) -> Token:
        if self.next_token.kind != kind:
            hint = "; expected a string in single quotes" if kind == STRING else ""
            raise self.next_token.create_unexpected_error(hint)
        return self.read_token()

    def _scan_token(self, position: int) -> Token:
        match = self._match_token(self._text, position)
        assert match is not None
        kind = match.lastgroup or ""
        text: str = match[kind]
        token = Token(kind, text, match.end() - len(text))
        if kind == "operator":
            token.kind = text
        elif kind == NAME:
            keyword = text.upper()
            if keyword in _KEYWORDS:
                token.kind = keyword
        return token
