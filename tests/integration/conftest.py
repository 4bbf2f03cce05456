from tests.support.fixtures.messaging import configured_broker  # noqa: F401
