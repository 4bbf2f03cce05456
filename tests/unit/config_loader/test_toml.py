"""Loading and conversion of TOML settings."""

import pytest

from zbroker.config.conversion import parse_size
from zbroker.config.section import GIB, KIB, MIB
from zbroker.config.settings import DestinationPolicy, JournalSettings, RedeliverySettings, Settings
from zbroker.config_loader.load import load_settings
from zbroker.config_loader.toml_file import format_toml
from zbroker.model.errors import ConfigurationError

SAMPLE_TOML = """
name = "брокер 👩‍💻"
virtual_topics = []
destinations = ["注文", "topic://prices"]

[usage]
memory_bytes = "1.5 GB"
memory_alarm_fraction = 1

[[policies]]
destination = "a.>"
prefetch = 0
redelivery = {}
dead_letters.process_non_persistent = false

[[composites]]
destination = "all"
forward_to = [
    { destination = "one" },
    { destination = "topic://two", selector = "n > 1" },
]
"""


def test_numbers_and_booleans_may_be_quoted(load_config):
    settings = load_config("workers = '3'\nadvisories = 'false'\nusage.memory_alarm_fraction = '0.5'")
    assert (settings.workers, settings.advisories, settings.usage.memory_alarm_fraction) == (3, False, 0.5)


def test_a_flag_that_is_not_utf8_is_rejected_for_a_number(get_config_error):
    assert get_config_error("", workers="\udc80") == r"workers: must be a whole number, not '\udc80'"


def test_no_file_gives_the_defaults():
    assert load_settings(None) == Settings()


def test_a_file_is_converted_to_settings(load_config):
    settings = load_config(SAMPLE_TOML)
    assert (settings.name, settings.usage.memory_bytes, settings.virtual_topics) == ("брокер 👩‍💻", 1536 * MIB, ())
    assert (settings.policies[0].prefetch, settings.policies[0].redelivery) == (0, RedeliverySettings())
    assert settings.composites[0].forward_to[1].selector == "n > 1"


def test_settings_round_trip_through_toml(load_config):
    assert load_config(format_toml(load_config(SAMPLE_TOML))) == load_config(SAMPLE_TOML)
    assert format_toml(Settings()) == ""


def test_crlf_and_a_byte_order_mark_do_not_change_the_settings(load_config, get_config_error):
    assert load_config(SAMPLE_TOML.replace("\n", "\r\n"), "utf-8-sig") == load_config(SAMPLE_TOML)
    assert get_config_error("# é\r\n\r\nnam = 1\r\n", "utf-8-sig").startswith("z.toml:3: nam:")


def test_another_encoding_is_rejected_with_its_line(get_config_error):
    assert get_config_error('\nname = "é"', "cp1252") == "z.toml:2: is not UTF-8; save the file in that encoding"


def test_flags_override_the_file_unless_they_are_none(load_config):
    settings = load_config('name = "file"\nworkers = 3\nlisten = ["tcp://a:1"]', name=None, workers=5, listen=())
    assert (settings.name, settings.workers, settings.listen) == ("file", 5, ())


def test_a_whole_section_can_be_overridden():
    sections = {"journal": JournalSettings(sync=False), "policies": (DestinationPolicy(),)}
    assert load_settings(None, **sections) == Settings(**sections)


def test_an_invalid_flag_is_reported_without_a_file_location(get_config_error):
    assert get_config_error("workers = 3", workers=0) == "workers: must be at least 1, not 0"


@pytest.mark.parametrize(
    ("text", "size"),
    [("64 mb", 64 * MIB), ("1GB", GIB), ("10m", 10 * MIB), ("2\xa0KiB", 2 * KIB), (" 1.5 g ", 1536 * MIB), ("7 b", 7)],
)
def test_sizes_accept_common_unit_spellings(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "mb", "-1", "1.5", "1,5 gb", "1,024", "10 mbit", "1e3"])
def test_an_ambiguous_size_is_rejected(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\n[usage]\nmemory_byte = 1", "3: usage.memory_byte: unknown setting 'memory_byte'; did you mean 'memory_b"),
        ("sync = false", "1: sync: unknown setting 'sync'; did you mean 'journal.sync'?"),
        ('"a\\nb" = 1', "1: a\\nb: unknown setting"),
        ("[[policies]]\ndestination = 'a'\n[[policies]]\nuse_cache = 7", "4: policies[1].use_cache: must be true or"),
        ("[policies]", "1: policies: must be a list: write [[policies]]"),
        ("'x` - at `$.listen[9]' = 1", "1: x` - at `$.listen[9]: unknown setting"),
        ("listen = 'tcp://a:1'", "1: listen: must be a list"),
        ("listen = [1]", "1: listen[0]: must be text in quotes, not 1"),
        ("workers = '300'", "1: workers: must be at most 256, not 300"),
        ("[[policies]]\nprefetch = -1", "2: policies[0].prefetch: must be at least 0, not -1"),
        ("[[policies]]\nredelivery.delay = 1", "2: policies[0].redelivery.delay: unknown setting"),
        ("[[policies]]\nprefetch = 'null'", "2: policies[0].prefetch: must be a whole number, not 'null'"),
        ("usage = 1", "1: usage: must be a table"),
        ("name = 1", "1: name: must be text"),
        ("name = '../x'", "1: name: must be 1 to 128 bytes"),
        ("workers = true", "1: workers: must be a whole number"),
        ("data_directory = 'a'\nworkers = = 1", "2: invalid TOML at column 11"),
        ('data_directory = "c:\\temp"', "1: data_directory: must be a path with no control characters"),
        ("usage.memory_bytes = 'lots'", "1: usage.memory_bytes: 'lots' is not a size"),
        ("usage.memory_alarm_fraction = nan", "1: usage.memory_alarm_fraction: must be at least"),
        ("journal.segment_bytes = '2g'", "1: journal.segment_bytes: must be at most 1 gb, not 2 gb"),
        ("\nlisten = [\n'tcp://a:1',\n'stmp://a:2',\n]\nname = 'a'", "2: listen[1]: stmp://a:2: unknown scheme"),
        ("listen = ['tcp://a:1', 'stomp://a:1']", "1: listen[1]: a:1 is given twice"),
        ("destinations = ['a.*']", "1: destinations[0]: queue://a.* must be neither a wildcard"),
        ("destinations = ['a?isDLQ=true']", "1: destinations[0]: queue://a?isDLQ=true must have no options"),
        ("[[policies]]\ndestination = 'que://a'", "2: policies[0].destination: destination 'que://a' has an unknown"),
        ("[[policies]]\n[[policies]]", "2: policies[1].destination: queue://> is given twice"),
        ("[[policies]]\ndestination = 'temp-queue://a'", "2: policies[0].destination: temporary names are made"),
        ("[[policies]]\ndead_letters.strategy = 'share'", "2: policies[0].dead_letters.strategy: unknown value"),
        ("[[policies]]\ndead_letters.queue = 'a,b'", "2: policies[0].dead_letters.queue: must give the bare name"),
        ("[[virtual_topics]]\nprefix = 'C.*'", "2: virtual_topics[0].prefix: must end with '.'"),
        ("[[composites]]\ndestination = 'a'", "1: composites[0]: needs 'forward_to'"),
        ("[[composites]]\ndestination = 'a'\nforward_to = []", "3: composites[0].forward_to: must not be empty"),
        (
            "[[composites]]\ndestination = 'a'\n[[composites.forward_to]]\ndestination = 'b'\nselector = 'n >'",
            "5: composites[0].forward_to[0].selector: selector 'n >' is invalid",
        ),
    ],
)
def test_an_error_is_one_line_with_its_location(get_config_error, text, expected):
    assert get_config_error(text).startswith(f"z.toml:{expected}")


def test_a_file_that_is_missing_huge_or_too_deep_is_rejected(get_config_error):
    with pytest.raises(ConfigurationError, match=r"absent\.toml: cannot be read: No such file"):
        load_settings("absent.toml")
    assert "over the limit" in get_config_error("#" * (4 * MIB + 1))
    assert "invalid TOML" in get_config_error("a = " + "[" * 5000)
