"""The state that the supervisor passes to an auxiliary process (admin or bridge)."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from zbroker.config.listeners import ListenerSettings
from zbroker.config.settings import Settings
from zbroker.config_loader.reload import decode_settings
from zbroker.process.control_channel import ChildStatus, ControlChannel, ControlCommand
from zbroker.transport.bound_listener import BoundListener


class BrokerState(StrEnum):
    """The broker's lifecycle state, as published by the supervisor."""

    STANDBY = "standby"  # another host or broker serves this data
    STARTING = "starting"  # the store is recovering, at the start or after a crash
    READY = "ready"
    STOPPING = "stopping"


@dataclass
class ProcessContext:
    """The inputs of an auxiliary process, which keeps running while the store and the workers restart."""

    settings: Settings
    bound_listeners: list[BoundListener]  # the listeners that this process serves
    listener_uris: list[tuple[ListenerSettings, str]]  # all listeners open at the fork, with their bound ports
    local_socket_path: str  # private to the broker's user
    run_directory: str
    channel: ControlChannel
    state: BrokerState

    def start_control_listener(
        self, on_reload: Callable[[Settings], object], on_state: Callable[[BrokerState], object] | None = None
    ) -> asyncio.Future[None]:
        """Call once, in the running loop. The future is done when the process must exit.

        From then on `settings` and `state` are kept up to date, and the process is restarted if its loop hangs.
        """
        loop = asyncio.get_running_loop()
        exit_requested: asyncio.Future[None] = loop.create_future()

        def on_control_command() -> None:
            command, payload = self.channel.receive()
            if command is ControlCommand.STATE:
                self.state = BrokerState(payload)
                if on_state:
                    on_state(self.state)
            elif command is ControlCommand.RELOAD:
                self.settings = decode_settings(payload)
                on_reload(self.settings)
                self.channel.confirm_reload()
            else:
                loop.remove_reader(self.channel.fileno())
                exit_requested.set_result(None)

        loop.add_reader(self.channel.fileno(), on_control_command)
        self.channel.start_heartbeats(loop)
        self.channel.send(ChildStatus.READY)
        return exit_requested
