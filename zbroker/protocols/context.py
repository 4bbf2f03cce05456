"""Defines the dependencies that protocol handlers receive from their worker."""

from collections.abc import Callable
from typing import final

from zbroker.config.settings import Settings
from zbroker.eventloop.run_queue import RunQueue
from zbroker.protocols.frame_admission import PreemptedFrames
from zbroker.queue.memory_account import MemoryAccount
from zbroker.services.auth_service import AuthService
from zbroker.session.factory import SessionFactory


@final
class ProtocolContext:
    """The dependencies that the handlers of all protocols share. There is one instance per worker."""

    def __init__(
        self,
        run_queue: RunQueue,
        broker_id: str,
        get_settings: Callable[[], Settings],
        session_factory: SessionFactory,
        auth_service: AuthService,
        memory_account: MemoryAccount,
    ) -> None:
        self.run_queue = run_queue
        self.broker_id = broker_id
        self.get_settings = get_settings  # a reload replaces the settings
        self.session_factory = session_factory
        self.auth_service = auth_service
        self.memory_account = memory_account
        self.preempted_frames = PreemptedFrames(
            max(memory_account.capacity_bytes, get_settings().limits.max_message_bytes)
        )
        self.logs = session_factory.logs
