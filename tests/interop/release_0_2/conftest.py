import pytest

from tests.interop.release_0_2.release import RELEASE_COMMIT, extract_release, is_release_available
from tests.support.fixtures.replication import etcd, has_etcd  # noqa: F401


@pytest.fixture(scope="session")
def release_environment(tmp_path_factory):
    """The environment variables that make a subprocess run release 0.2.0."""
    if not is_release_available():
        pytest.skip(f"expected: commit {RELEASE_COMMIT} is not in this checkout; run `git fetch --unshallow`")
    return extract_release(tmp_path_factory.mktemp("release_0_2"))
