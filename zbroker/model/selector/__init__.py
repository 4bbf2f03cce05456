"""JMS message selectors. The language is described in docs/selectors.md."""

from zbroker.model.selector.index import SelectorIndex
from zbroker.model.selector.operators import CONVERT_PREFIX
from zbroker.model.selector.selector import Selector, parse_selector

__all__ = ["CONVERT_PREFIX", "Selector", "SelectorIndex", "parse_selector"]
