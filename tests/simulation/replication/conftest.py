from tests.support.fixtures.replication import small_chunks  # noqa: F401
