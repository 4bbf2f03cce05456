"""Parses peer://group/name: an embedded broker that forms a network with its multicast group."""

import os
from urllib.parse import quote

from zbroker.client.peer_auth_options import read_peer_auth_config
from zbroker.client.transport_interface import TransportFactory
from zbroker.client.uri_options import UriOptions
from zbroker.client.vm.connector import VmConnector, read_launch_config
from zbroker.config.connector_uris import MULTICAST_OPTIONS, parse_multicast_group
from zbroker.model.errors import ConfigurationError
from zbroker.model.uri import Uri


def create_peer_factory(uri_options: UriOptions) -> TransportFactory:
    uri = uri_options.uri
    broker_name = uri.path.removeprefix("/")
    if uri.port is not None or "/" in broker_name:
        raise ConfigurationError(f"{uri}: needs a group, a broker's name and no port, as in peer://sales/laptop")
    launch_config = read_launch_config(broker_name or f"peer-{os.urandom(8).hex()}", uri_options, "")
    if launch_config.settings.setdefault("persistent", bool(broker_name)) and not broker_name:
        raise ConfigurationError(
            f"{uri}: a persistent peer needs a name to locate its journal, as in peer://{uri.host}/laptop"
        )
    options = {
        option: value for option in MULTICAST_OPTIONS if option != "group" and (value := uri_options.get_string(option))
    }
    group_uri = Uri("multicast", "default", None, "", {"group": uri.host or "default", **options})
    parse_multicast_group(group_uri)
    group_uri_text = "multicast://default?" + "&".join(
        f"{key}={quote(value)}" for key, value in group_uri.options.items()
    )
    auth_config = read_peer_auth_config(uri_options)
    host = "127.0.0.1" if auth_config.is_local_only else "0.0.0.0"
    launch_config.settings["listen"] = [f"tcp://{host}:0?discoveryUri={quote(group_uri_text, safe='')}"]
    launch_config.settings["network"] = {
        "connectors": [{"uri": group_uri_text, "name": "peer"}],
        "drain_on_stop": True,
        "secret": auth_config.secret,
        "anonymous_peers": auth_config.allows_anonymous_peers,
    }
    return VmConnector(uri_options, launch_config).connect
