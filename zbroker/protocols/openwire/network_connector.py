"""Determines which queues an ActiveMQ network connector forwards, from the properties in its BrokerInfo."""

import re
from typing import Final, final

from zbroker.model.destination import Destination, parse_destination
from zbroker.model.errors import InvalidDestinationError
from zbroker.model.wildcards import DestinationTree

# The text is a Java properties file, with one line for each property.
_PROPERTY_PATTERN: Final = re.compile(r"^(\w+)=(.*?)\r?$", re.MULTILINE)
_ESCAPE_PATTERN: Final = re.compile(r"\\(?:u([0-9A-Fa-f]{4})|(.))")
_OPTIONS_PATTERN: Final = re.compile(r"\?.*")


@final
class ConnectorScope:
    """The destination filters of one network connector."""

    def __init__(self, network_properties: str) -> None:
        properties = {match[1]: match[2] for match in _PROPERTY_PATTERN.finditer(network_properties)}
        dynamic_list = properties.get("dynamicallyIncludedDestinations", "")
        self._excluded = _parse_destination_list(properties.get("excludedDestinations", ""))
        self._static = _parse_destination_list(properties.get("staticallyIncludedDestinations", ""))
        self._dynamic = _parse_destination_list(dynamic_list if dynamic_list.strip("[]") else "queue://>")
        self._is_static_only = properties.get("staticBridge") == "true"

    def forwards_queue(self, queue: Destination) -> bool:
        if self._excluded.find_covering(queue):
            return False
        return bool(
            self._static.find_covering(queue) or (not self._is_static_only and self._dynamic.find_covering(queue))
        )


def _parse_destination_list(escaped_text: str) -> DestinationTree[Destination]:
    """Parse a list such as `[queue\\://a,topic\\://b]`."""
    text = _ESCAPE_PATTERN.sub(lambda match: chr(int(match[1], 16)) if match[1] else match[2], escaped_text)
    patterns: DestinationTree[Destination] = DestinationTree()
    for name in text.strip("[]").split(","):
        try:
            pattern = parse_destination(_OPTIONS_PATTERN.sub("", name))
        except InvalidDestinationError:
            continue  # no queue of this broker can have that name
        patterns.add(pattern, pattern)
    return patterns
