"""Set lookups and the selector index agree with term-by-term evaluation."""

import random

import pytest

from tests.unit.model.test_selector import CONVERT, build_message
from zbroker.model.selector import SelectorIndex, nodes, parse_selector
from zbroker.model.selector.optimizer import optimize_node
from zbroker.model.selector.parser import parse_expression

LITERALS = ["1", "-1", "1.0", "2.5", "'1'", "'01'", "'x'", "'true'", "TRUE", "9007199254740993", "9007199254740992.0"]
VALUES = [None, 1, -1, 1.0, 2.5, "1", "01", "1e0", "x", "true", True, False, b"1", 2**53, 2**53 + 1, float("nan")]


def generate_selector(generator, depth):
    if depth:
        terms = [generate_selector(generator, generator.randrange(depth)) for _ in range(generator.randint(1, 5))]
        return generator.choice(["(%s)", "(%s)", "NOT (%s)"]) % generator.choice([" OR ", " AND "]).join(terms)
    if generator.random() < 0.1:
        return generator.choice(["a + 1 = 2", "a IN ('1', 'x')"])
    return f"{generator.choice('aab')} {generator.choice(['=', '=', '<>'])} {generator.choice(LITERALS)}"


def evaluate_node(node, message):
    try:
        return node.evaluate(message)
    except ArithmeticError:
        return "error"


@pytest.mark.parametrize("prefix", ["", CONVERT])
def test_optimized_and_indexed_selectors_agree_with_the_syntax_tree(prefix):
    generator = random.Random(1)
    messages = [build_message({"a": value, "b": generator.choice(VALUES)}) for value in VALUES * 2]
    for _ in range(600):
        text = prefix + generate_selector(generator, 2)
        root, selector, index = parse_expression(text), parse_selector(text), SelectorIndex()
        optimized_root = optimize_node(root, bool(prefix))
        if selector.index_keys:
            index.add(text, selector.index_keys)
        for message in messages:
            expected = evaluate_node(root, message)
            assert evaluate_node(optimized_root, message) is expected, text
            if selector.index_keys and expected is True:
                assert text in index.find_candidates(message)
        if selector.index_keys:
            index.remove(text, selector.index_keys)
        assert index.get_lookup_cost() == 0


@pytest.mark.parametrize(("term", "operator"), [("id={}", " OR "), ("id='{}'", " OR "), ("id<>-{}", " AND ")])
def test_equality_chain_needs_no_comparison(term, operator, monkeypatch):
    monkeypatch.delattr(nodes, "compare_values")
    selector = parse_selector(CONVERT + operator.join(map(term.format, range(4000))))
    message = build_message({"id": "3999"})
    assert selector.estimate_cost(message) < 10
    assert selector.matches(message)
