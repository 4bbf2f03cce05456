"""Runs the store and the workers as a group: they are forked together, and all restart when one exits."""

import logging
import time
from collections.abc import Callable
from functools import partial

from zbroker.model.errors import BrokerError
from zbroker.process.control_channel import ChildStatus, ControlChannel, ControlCommand
from zbroker.process.process_context import BrokerState
from zbroker.runtime.child_process import ChildProcess
from zbroker.runtime.failover import LeaderStore
from zbroker.runtime.ipc_resources import IpcResources
from zbroker.runtime.memory_alarm import MemoryAlarm
from zbroker.runtime.store_process import run_store
from zbroker.runtime.supervisor_loop import TICK_INTERVAL_S, SupervisorLoop
from zbroker.runtime.worker_process import run_worker
from zbroker.transport.bound_listener import BoundListener

_log = logging.getLogger("zbroker")
_STOP_PHASE_TIMEOUT_S = 5.0
_MAX_FAILED_BOOTS = 3
_MIN_RESTART_INTERVAL_S = 0.25  # limits the CPU cost of a crash loop


def _run_store(ipc_resources: IpcResources, channel: ControlChannel) -> None:
    run_store(
        ipc_resources.settings,
        ipc_resources.claim_store_sockets(),
        partial(channel.send, ChildStatus.READY),
        channel.record_heartbeat,
    )


class ProcessGroup:
    """Starts, monitors, restarts and stops the store process and the worker processes."""

    def __init__(
        self,
        supervisor_loop: SupervisorLoop,
        listeners: list[BoundListener],
        run_directory: str,
        memory_alarm: MemoryAlarm,
    ) -> None:
        self._supervisor_loop = supervisor_loop
        self._listeners = listeners
        self._run_directory = run_directory
        self._memory_alarm = memory_alarm
        self._children = supervisor_loop.children  # the store, then the workers

    def run(self) -> None:
        """Run until shutdown is requested. Raises BrokerError if the broker cannot start or continue."""
        failed_boot_count = 0
        self._supervisor_loop.publish_state(BrokerState.STARTING, "recovering the journal")
        while True:
            started_s = time.monotonic()
            try:
                self._fork_children()
                exited_child = self._wait_until(self._are_all_ready)
                failed_boot_count = failed_boot_count + 1 if exited_child else 0
                if exited_child is None and not self._supervisor_loop.is_stop_requested:
                    self._supervisor_loop.publish_state(BrokerState.READY, "serving")
                    _log.info("ready")
                    exited_child = self._wait_until(lambda: False)
                if exited_child is None:
                    self._stop_children()
                    return
            finally:
                exit_descriptions = {child: child.kill_and_reap() for child in self._children}
                self._children.clear()
            if failed_boot_count >= _MAX_FAILED_BOOTS:
                raise BrokerError(
                    f"{exited_child.role} cannot start: it {exit_descriptions[exited_child]}; see the log above"
                )
            _log.error(
                "%s %s; restarting the store and all workers", exited_child.role, exit_descriptions[exited_child]
            )
            self._supervisor_loop.publish_state(
                BrokerState.STARTING,
                f"recovering the journal, after {exited_child.role} {exit_descriptions[exited_child]}",
            )
            time.sleep(max(started_s + _MIN_RESTART_INTERVAL_S - time.monotonic(), 0))

    def run_term(self, leader_store: LeaderStore) -> None:
        """Run workers for `leader_store`, until a process exits, the store steps down or shutdown is requested."""

        def is_stepping_down() -> bool:
            return leader_store.process.last_status is ChildStatus.STEPPING_DOWN

        try:
            self._fork_children(leader_store)
            exited_child = self._wait_until(self._are_all_ready)
            if exited_child is None and not self._supervisor_loop.is_stop_requested:
                self._supervisor_loop.publish_state(BrokerState.READY, "serving as the leader")
                _log.info("ready")
                exited_child = self._wait_until(is_stepping_down)
            if exited_child is None:
                self._stop_children()
        finally:
            exit_descriptions = {child: child.kill_and_reap() for child in self._children}
            self._children.clear()
        if exited_child is not None:
            _log.warning(
                "%s %s; this broker serves no clients until it is elected again",
                exited_child.role,
                exit_descriptions[exited_child],
            )

    def _fork_children(self, leader_store: LeaderStore | None = None) -> None:
        settings, descriptors_to_close = (
            self._supervisor_loop.settings,
            self._supervisor_loop.get_auxiliary_descriptors(),
        )
        ipc_resources = IpcResources(
            settings, self._listeners, self._run_directory, leader_store.socket_pairs if leader_store else None
        )
        try:
            self._children.append(
                leader_store.process
                if leader_store
                else ChildProcess("store", partial(_run_store, ipc_resources), descriptors_to_close)
            )
            for index in range(settings.workers):
                self._children.append(
                    ChildProcess(f"worker {index}", partial(run_worker, ipc_resources, index), descriptors_to_close)
                )
        finally:
            ipc_resources.close()
        self._memory_alarm.reason = ""

    def _are_all_ready(self) -> bool:
        return all(child.last_status for child in self._children)

    def _wait_until(self, condition: Callable[[], bool]) -> ChildProcess | None:
        """Wait for `condition`, a shutdown request or the exit of a child. Return the child that exited, if any."""
        while not condition():
            exited_child = self._poll_children()
            if exited_child is not None or self._supervisor_loop.is_stop_requested:
                return exited_child
            if self._memory_alarm.check([child.pid for child in self._children]):
                self._children[1].channel.send(ControlCommand.ALARM, self._memory_alarm.reason)
        return None

    def _poll_children(self) -> ChildProcess | None:
        for child in self._supervisor_loop.wait(self._children):
            status, reason = child.channel.receive()
            if status is ChildStatus.FAILED:
                raise BrokerError(reason)
            if status is ChildStatus.DISCONNECTED:
                child.wait(TICK_INTERVAL_S)
                return child
            child.last_status = ChildStatus(status.value)
        return None

    def _stop_children(self) -> None:
        store, *workers = self._children
        if self._are_all_ready():  # otherwise startup is incomplete, and draining is skipped
            for worker in workers:
                worker.channel.send(ControlCommand.DRAIN)
            deadline_s = time.monotonic() + _STOP_PHASE_TIMEOUT_S
            while any(worker.last_status is not ChildStatus.DRAINED for worker in workers):
                if time.monotonic() > deadline_s or self._poll_children():
                    break
            for worker in workers:
                worker.channel.send(ControlCommand.EXIT)
            deadline_s = time.monotonic() + _STOP_PHASE_TIMEOUT_S
            for child in (*workers, store):
                child.wait(max(deadline_s - time.monotonic(), 0))
