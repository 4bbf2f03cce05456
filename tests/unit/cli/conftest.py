from tests.support.fixtures.config_loader import _scratch_directory, get_config_error, load_config  # noqa: F401
