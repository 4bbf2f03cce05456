from tests.support.fixtures.config_loader import (  # noqa: F401
    _scratch_directory,
    get_config_error,
    load_config,
    read_config,
)
