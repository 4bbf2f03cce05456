from tests.support.fixtures.messaging import broker  # noqa: F401
