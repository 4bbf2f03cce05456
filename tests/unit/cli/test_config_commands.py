import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.support.paths import REPOSITORY_ROOT
from zbroker.cli.config import config

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"


def run_config_command(*arguments):
    return CliRunner().invoke(config, arguments)


def read_example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (DOCS_DIRECTORY / page).read_text(), re.DOTALL)[1]


def test_check_lists_what_has_no_effect_and_succeeds():
    Path("a.xml").write_text('<broker useJmx="true"/>')
    result = run_config_command("check", "a.xml")
    assert result.exit_code == 0
    assert result.stdout == "a.xml:1: <broker useJmx>: has no effect: it applies only to the JVM\na.xml: ok\n"


def test_check_fails_with_one_line():
    Path("a.toml").write_text("workers = 0")
    result = run_config_command("check", "a.toml")
    assert (result.exit_code, result.stderr) == (1, "Error: a.toml:1: workers: must be at least 1, not 0\n")


def test_convert_prints_the_documented_toml_with_warnings_on_stderr():
    Path("a.xml").write_text(read_example("activemq-xml.md", "xml"))
    result = run_config_command("convert", "a.xml")
    assert result.stdout == read_example("activemq-xml.md", "toml")
    assert "useJmx" in result.stderr


def test_the_settings_page_is_current_and_its_example_loads(load_config):
    assert (DOCS_DIRECTORY / "settings.md").read_text() == run_config_command("reference").stdout, (
        "run: zbroker config reference > docs/settings.md"
    )
    assert load_config(read_example("settings.md", "toml")).policies[0].dead_letters.strategy == "individual"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('name =\xa0"a"', "no-break space"),
        ("name = \u201ca\u201d", "left double quotation mark"),
        ('name = "a"\rworkers = 1', "lone carriage return"),
        ('<broker\n\xa0brokerName="a"/>', "no-break space"),
    ],
)
def test_invalid_typographic_character_is_named_in_the_error(get_config_error, text, cause):
    assert f"the line contains a {cause}" in get_config_error(text)
