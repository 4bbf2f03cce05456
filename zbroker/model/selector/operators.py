"""Comparison and arithmetic for selectors, with ActiveMQ's type rules.

With `convert_strings`, a string operand is converted to a number or a boolean where the operation needs one.
"""

import math
import re
from typing import Final

CONVERT_PREFIX: Final = "convert_string_expressions:"  # a selector that starts with this sets `convert_strings`

LESS: Final = 1
EQUAL: Final = 2
GREATER: Final = 4
UNORDERED: Final = 0

MAX_MAGNITUDE: Final = 1 << 63
_MAX_CONCATENATED_CHARACTERS: Final = 65_536
_INTEGER_PATTERN: Final = re.compile(r"[+-]?[0-9]{1,19}")
_DECIMAL_PATTERN: Final = re.compile(r"[+-]?(?:[0-9]{1,400}+\.?[0-9]{0,400}+|\.[0-9]{1,400}+)(?:[eE][+-]?[0-9]{1,4})?")


def compare_values(left: object, right: object, convert_strings: bool) -> int:
    """Return LESS, EQUAL or GREATER; or UNORDERED for incompatible types, which makes every comparison false."""
    if isinstance(left, str):
        if isinstance(right, str):
            return EQUAL if left == right else LESS if left < right else GREATER
        if convert_strings:
            left = _coerce_string(left, right)
    elif convert_strings and isinstance(right, str):
        right = _coerce_string(right, left)
    if isinstance(left, bool) != isinstance(right, bool):
        return UNORDERED
    if isinstance(left, int) and isinstance(right, int):
        return EQUAL if left == right else LESS if left < right else GREATER
    if isinstance(left, (int, float)) and isinstance(right, (int, float)):
        left_number, right_number = float(left), float(right)
        return (
            EQUAL
            if left_number == right_number
            else LESS
            if left_number < right_number
            else GREATER
            if left_number > right_number
            else UNORDERED
        )
    return UNORDERED


def apply_arithmetic(operator: str, left: object, right: object, convert_strings: bool) -> object:
    """Return `left operator right`. Raises ArithmeticError or ValueError if the result is undefined."""
    if (
        operator == "+"
        and isinstance(left, str)
        and (isinstance(right, str) or to_number(left, convert_strings) is None)
    ):
        return _concatenate(left, right)
    left_number, right_number = to_number(left, convert_strings), to_number(right, convert_strings)
    if left_number is None or right_number is None:
        raise ArithmeticError("an operand is not a number")
    if operator == "/":
        return float(left_number) / float(right_number)
    if operator == "%":
        return math.fmod(float(left_number), float(right_number))
    if isinstance(left_number, int) and isinstance(right_number, int):
        integer_result = (
            left_number + right_number
            if operator == "+"
            else left_number - right_number
            if operator == "-"
            else left_number * right_number
        )
        if not -MAX_MAGNITUDE <= integer_result < MAX_MAGNITUDE:
            raise OverflowError("the result does not fit 64 bits")
        return integer_result
    left_float, right_float = float(left_number), float(right_number)
    return (
        left_float + right_float
        if operator == "+"
        else left_float - right_float
        if operator == "-"
        else left_float * right_float
    )


def to_number(value: object, convert_strings: bool) -> int | float | None:
    if isinstance(value, str):
        return _parse_number(value) if convert_strings else None
    return value if isinstance(value, (int, float)) and not isinstance(value, bool) else None


def parse_boolean(text: str) -> bool:
    return len(text) == 4 and text.lower() == "true"


def _coerce_string(text: str, other: object) -> object:
    if isinstance(other, bool):
        return parse_boolean(text)
    return _parse_number(text)


def _parse_number(text: str) -> int | float | None:
    if _INTEGER_PATTERN.fullmatch(text):
        return int(text)
    return float(text) if _DECIMAL_PATTERN.fullmatch(text) else None


def _concatenate(left: str, right: object) -> str:
    if not isinstance(right, (str, int, float)):
        raise ArithmeticError("the right operand cannot be converted to a string")
    right_text = str(right).lower() if isinstance(right, bool) else str(right)
    if len(left) + len(right_text) > _MAX_CONCATENATED_CHARACTERS:
        raise OverflowError("the concatenated string is too long")
    return left + right_text
