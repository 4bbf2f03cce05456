"""Maps between STOMP destination names, such as `/queue/orders`, and the broker's destinations."""

from typing import Final, final

from zbroker.model.destination import MAX_COMPOSITE_PARTS, Destination, DestinationKind, parse_destination

_PREFIXES: Final = {
    DestinationKind.QUEUE: "/queue/",
    DestinationKind.TOPIC: "/topic/",
    DestinationKind.TEMP_QUEUE: "/remote-temp-queue/",
    DestinationKind.TEMP_TOPIC: "/remote-temp-topic/",
}
_LOCAL_TEMP_PREFIXES: Final = {DestinationKind.TEMP_QUEUE: "/temp-queue/", DestinationKind.TEMP_TOPIC: "/temp-topic/"}
_SCHEMES: Final = tuple([f"{kind.value}://" for kind in DestinationKind])
ALL_PREFIXES: Final = (*_PREFIXES.values(), *_LOCAL_TEMP_PREFIXES.values())


@final
class DestinationMapper:
    """Parses and formats destination names for one connection.

    `/temp-queue/x` is an alias, local to the connection, for a temporary destination with a unique name. The first use
    of an alias adds it to `pending_temporaries`, and the handler creates it.
    """

    def __init__(self, connection_id: str) -> None:
        self._connection_id = connection_id
        self._qualified_by_alias: dict[str, str] = {}
        self._alias_by_qualified: dict[str, str] = {}
        self.pending_temporaries: list[Destination] = []
        self._cached_text = ""
        self._cached_destination: Destination | None = None

    def parse_destination(self, text: str) -> Destination:
        if self._cached_destination is None or text != self._cached_text:
            parts = [self._qualify_name(part.strip()) for part in text.split(",", MAX_COMPOSITE_PARTS)]
            self._cached_destination = parse_destination(",".join(parts))
            self._cached_text = text
        return self._cached_destination

    def _qualify_name(self, part: str) -> str:
        for kind, prefix in _PREFIXES.items():
            if part.startswith(prefix):
                return f"{kind.value}://{part[len(prefix) :]}"
        for kind, prefix in _LOCAL_TEMP_PREFIXES.items():
            if part.startswith(prefix):
                if part not in self._qualified_by_alias:
                    temporary = Destination(kind, f"{self._connection_id}:{len(self._qualified_by_alias) + 1}")
                    self._qualified_by_alias[part] = temporary.qualified_name
                    self._alias_by_qualified[temporary.qualified_name] = part
                    self.pending_temporaries.append(temporary)
                return self._qualified_by_alias[part]
        # A bare name is a queue, even after a topic in a composite destination.
        return part if part.startswith(_SCHEMES) or not part else f"queue://{part}"

    def format_destination(self, destination: Destination) -> str:
        if destination.is_composite:
            return ",".join([self.format_destination(part) for part in destination.get_parts()])
        if destination.is_temporary:
            return (
                self._alias_by_qualified.get(destination.qualified_name)
                or _PREFIXES[destination.kind] + destination.name
            )
        return ("/queue/" if destination.is_queue else "/topic/") + destination.name
