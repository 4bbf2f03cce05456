"""Checks the relative links, anchors and repository paths in README.md and docs/."""

import re

import pytest

from tests.support.paths import REPOSITORY_ROOT

PAGE_PATHS = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").rglob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
REPOSITORY_PATH_PATTERN = re.compile(r"(?<![\w./~-])(?:zbroker|scripts|tests|docs|deploy|\.ci)/[\w./*-]*[\w*]")

for_each_page = pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)


def read_prose(page_path):
    return CODE_BLOCK_PATTERN.sub("", page_path.read_text())


def list_anchors(page_path):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page_path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_link_valid(page_path, link):
    relative_path, _, anchor = link.partition("#")
    target_path = page_path.parent / relative_path if relative_path else page_path
    return target_path.exists() and (not anchor or anchor in list_anchors(target_path))


@for_each_page
def test_relative_links_resolve(page_path):
    links = re.findall(r"\]\((?![a-z]+:)([^)\s]+)\)", read_prose(page_path))
    assert [link for link in links if not is_link_valid(page_path, link)] == []


@for_each_page
def test_repository_paths_exist(page_path):
    path_patterns = REPOSITORY_PATH_PATTERN.findall(page_path.read_text())
    assert [pattern for pattern in path_patterns if not any(REPOSITORY_ROOT.glob(pattern))] == []
