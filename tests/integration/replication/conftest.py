from tests.support.fixtures.replication import etcd, has_etcd  # noqa: F401
