"""The pytest option --fail-on-skip, with which CI fails a test that lacks a program or privilege."""

import pytest

# Starts the reason of a skip that no installation step can prevent, such as one in a shallow clone.
EXPECTED_SKIP_PREFIX = "expected: "


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="report every skipped test as failed")


def _fail_if_skipped(config, report):
    if report.skipped and config.getoption("--fail-on-skip") and EXPECTED_SKIP_PREFIX not in report.longrepr[2]:
        report.outcome = "failed"
        report.longrepr = f"unexpected skip: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped(collector.config, (yield))
