"""A set of literals, with the equality of `operators.compare_values`."""

from typing import final

from zbroker.model.selector.operators import parse_boolean, to_number


@final
class _NumberSet:
    """Two integers compare exactly. An integer and a float compare as floats."""

    def __init__(self) -> None:
        self._integers: set[int] = set()
        self._floats: set[float] = set()
        self._all_as_floats: set[float] = set()

    def add(self, number: object) -> None:
        if isinstance(number, int):
            self._integers.add(number)
            self._all_as_floats.add(float(number))
        elif isinstance(number, float):
            self._floats.add(number)
            self._all_as_floats.add(number)

    def contains(self, number: object) -> bool:
        if isinstance(number, int):
            return number in self._integers or (len(self._floats) > 0 and float(number) in self._floats)
        return isinstance(number, float) and number in self._all_as_floats


@final
class LiteralSet:
    """Tests in constant time whether a value equals any of a list of strings and numbers."""

    def __init__(self, literals: list[object], convert_strings: bool) -> None:
        self._convert_strings = convert_strings
        self._strings: set[str] = set()
        self._numbers = _NumberSet()
        # The strings after conversion. Two strings are always compared unconverted.
        self._converted_numbers = _NumberSet()
        self._converted_booleans: set[bool] = set()
        for literal in literals:
            if not isinstance(literal, str):
                self._numbers.add(literal)
                continue
            self._strings.add(literal)
            if convert_strings:
                self._converted_numbers.add(to_number(literal, True))
                self._converted_booleans.add(parse_boolean(literal))

    def contains(self, value: object) -> bool:
        if isinstance(value, str):
            return value in self._strings or (self._convert_strings and self._numbers.contains(to_number(value, True)))
        if isinstance(value, bool):
            return value in self._converted_booleans
        return self._numbers.contains(value) or self._converted_numbers.contains(value)
