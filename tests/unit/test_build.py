"""Tests that scripts/test runs the compiled package, and that the example settings load."""

import os
from importlib import import_module
from pathlib import Path

import pytest

from tests.support.paths import REPOSITORY_ROOT
from zbroker.config_loader.load import load_settings


@pytest.mark.skipif(
    not os.environ.get("ZBROKER_EXPECT_COMPILED"), reason="only scripts/test guarantees a compiled build"
)
@pytest.mark.parametrize("name", ["model.message", "queue.dispatch", "routing.router", "protocols.stomp.frames"])
def test_the_package_under_test_is_compiled_and_outside_the_source_tree(name):
    path = Path(import_module(f"zbroker.{name}").__file__)
    assert path.suffix == ".so"
    assert not path.is_relative_to(REPOSITORY_ROOT / "zbroker")


def test_the_example_settings_load():
    settings = load_settings(str(REPOSITORY_ROOT / "deploy" / "zbroker.toml"))
    assert (settings.usage.memory_bytes, settings.policies[0].dead_letters.strategy) == (512 << 20, "individual")
