"""Recovers the scheduler's store: loads its index, then replays the journal from the last checkpoint."""

from typing import Final, final
from uuid import UUID

from zbroker.activemq_import import commands
from zbroker.activemq_import.errors import DECODING_ERRORS
from zbroker.activemq_import.journal import Journal
from zbroker.activemq_import.page_file import NodeReader, open_page_file
from zbroker.activemq_import.protobuf import ProtobufMessage

JOB_INDEX_NAME: Final = "scheduleDB.data"
_INDEX_TOKEN: Final = UUID("57ed642b-1ee3-47b3-be6d-b7297d500409")
_INDEX_VERSION: Final = 1
_ANY_DUE_TIME: Final = -1


@final
class StoredJob:
    """The schedule of one job. Its message is in the journal record at `location`."""

    def __init__(self, job_id: str, cron: str, repeat_count: int, due_ms: int, location: int) -> None:
        self.job_id = job_id
        self.cron = cron
        self.repeat_count = repeat_count  # remaining after the next delivery; negative means unlimited
        self.due_ms = due_ms
        self.location = location
        self.update_location = location  # of the last record that has been applied to it


def _read_metadata(reader: NodeReader) -> tuple[int, int]:
    """Return the last indexed location, and the root page of the schedulers."""
    token = b"".join([reader.read_long().to_bytes(8, signed=True) for _ in range(2)])
    if token != _INDEX_TOKEN.bytes or reader.read_int() != _INDEX_VERSION:
        raise ValueError("unknown scheduler index version")
    return reader.read_optional_location(), reader.read_long()


def _read_scheduler_page_id(reader: NodeReader) -> int:
    reader.read_string()
    return reader.read_long()


def _read_sized_location(reader: NodeReader) -> int:
    location = reader.read_location()
    reader.skip_bytes(5)  # the record's size and type
    return location


def _read_jobs(reader: NodeReader) -> list[StoredJob]:
    jobs = []
    for _ in range(reader.read_int()):
        job_id, repeat_count = reader.read_string(), reader.read_int()
        _start_ms, _delay_ms, due_ms, _period_ms = [reader.read_long() for _ in range(4)]
        job = StoredJob(job_id, reader.read_string(), repeat_count, due_ms, _read_sized_location(reader))
        if reader.read_bool():
            job.update_location = _read_sized_location(reader)
        jobs.append(job)
    return jobs


@final
class JobStore:
    """The jobs that ActiveMQ would have after a restart."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.has_index = False
        # By scheduler and job id. Older versions use the message id, so one id can have several jobs.
        self._jobs: dict[str, dict[str, list[StoredJob]]] = {}

    def list_jobs(self) -> list[StoredJob]:
        jobs = [job for jobs_by_id in self._jobs.values() for jobs in jobs_by_id.values() for job in jobs]
        return sorted(jobs, key=lambda job: (job.due_ms, job.location))

    def recover(self) -> None:
        indexed_location = self._load_index()
        for _, location, record in self.journal.iterate_records(indexed_location, indexed_location):
            try:
                if record[0] != commands.TRACE and location > indexed_location:
                    self._replay_command(record[0], commands.decode_command(record), location)
            except DECODING_ERRORS as error:
                raise self.journal.build_error(location, f"invalid command: {error}") from error

    def _load_index(self) -> int:
        page_file = open_page_file(self.journal.directory / JOB_INDEX_NAME)
        if page_file is None:
            return 0
        try:
            indexed_location, root_id = page_file.read_node(0, _read_metadata)
            for name, page_id in page_file.iterate_tree(root_id, NodeReader.read_string, _read_scheduler_page_id):
                jobs_by_id = self._jobs[name] = {}
                for _, jobs in page_file.iterate_tree(page_id, NodeReader.read_long, _read_jobs):
                    for job in jobs:
                        jobs_by_id.setdefault(job.job_id, []).append(job)
        finally:
            page_file.close()
        self.has_index = True
        return indexed_location

    def _replay_command(self, command_type: int, command: ProtobufMessage, location: int) -> None:
        jobs_by_id = self._jobs.setdefault(command.get_string(commands.JOB_SCHEDULER), {})
        job_id = command.get_string(commands.JOB_ID)
        jobs = jobs_by_id.get(job_id, [])
        due_ms = command.get_int(commands.JOB_PREVIOUS_DUE_TIME)
        if command_type == commands.ADD_JOB:
            if all(job.location != location for job in jobs):
                cron, repeat_count = command.get_string(commands.JOB_CRON), command.get_int(commands.JOB_REPEAT)
                job = StoredJob(job_id, cron, repeat_count, command.get_int(commands.JOB_DUE_TIME), location)
                jobs_by_id[job_id] = [*jobs, job]
        elif command_type == commands.RESCHEDULE_JOB:
            # Cleanup deletes superseded records, so the previous due time may be unknown here.
            for job in [job for job in jobs if job.update_location < location]:
                if len(jobs) == 1 or job.due_ms == due_ms:
                    job.due_ms, job.update_location = command.get_int(commands.JOB_NEXT_DUE_TIME), location
                    job.repeat_count -= job.repeat_count > 0 and not job.cron
        elif command_type == commands.REMOVE_JOB:
            is_any_time = due_ms == _ANY_DUE_TIME or len(jobs) == 1
            _remove_jobs(jobs_by_id, [job_id], location, None if is_any_time else range(due_ms, due_ms + 1))
        elif command_type == commands.REMOVE_JOBS:
            due_times = range(command.get_int(commands.JOBS_START_TIME), command.get_int(commands.JOBS_END_TIME) + 1)
            _remove_jobs(jobs_by_id, list(jobs_by_id), location, due_times)
        elif command_type == commands.DESTROY_SCHEDULER:
            _remove_jobs(jobs_by_id, list(jobs_by_id), location, None)
        else:
            raise ValueError(f"unknown command type {command_type}")


def _remove_jobs(
    jobs_by_id: dict[str, list[StoredJob]], job_ids: list[str], location: int, due_times: range | None
) -> None:
    """Remove the jobs with `job_ids` that precede `location` and are due within `due_times`, if that is given."""
    for job_id in job_ids:
        remaining_jobs = [
            job
            for job in jobs_by_id.pop(job_id, [])
            if job.update_location > location or (due_times is not None and job.due_ms not in due_times)
        ]
        if remaining_jobs:
            jobs_by_id[job_id] = remaining_jobs
