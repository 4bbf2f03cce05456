"""Reads the options with which a client authenticates the brokers that multicast discovers."""

import os

from zbroker.client.uri_options import UriOptions
from zbroker.config.network import check_secret
from zbroker.model.errors import ConfigurationError
from zbroker.security.peer_auth import PeerAuthConfig

SECRET_ENV_VAR = "ZBROKER_NETWORK_SECRET"


def read_peer_auth_config(uri_options: UriOptions) -> PeerAuthConfig:
    secret = uri_options.get_string("secret")
    source = SECRET_ENV_VAR if secret is None else uri_options.uri
    auth_config = PeerAuthConfig(
        os.environ.get(SECRET_ENV_VAR, "") if secret is None else secret, uri_options.get_bool("anonymousPeers", False)
    )
    try:
        check_secret(auth_config.secret)
    except ConfigurationError as error:
        raise ConfigurationError(f"{source}: {error}") from None
    return auth_config
