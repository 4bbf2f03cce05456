"""The types of KahaDB's journal commands, and the numbers of the protobuf fields that the import reads."""

from typing import Final

from zbroker.activemq_import.protobuf import ProtobufMessage, read_varint

TRACE: Final = 0
ADD_MESSAGE: Final = 1
REMOVE_MESSAGE: Final = 2
PREPARE: Final = 3
COMMIT: Final = 4
ROLLBACK: Final = 5
REMOVE_DESTINATION: Final = 6
SUBSCRIPTION: Final = 7
PRODUCER_AUDIT: Final = 8
ACK_FILE_MAP: Final = 9
UPDATE_MESSAGE: Final = 10
ADD_JOB: Final = 11
RESCHEDULE_JOB: Final = 12
REMOVE_JOB: Final = 13
REMOVE_JOBS: Final = 14
DESTROY_SCHEDULER: Final = 15
REWRITTEN_FILE: Final = 16

TRACE_TEXT: Final = 1
TRANSACTION: Final = 1  # of ADD_MESSAGE, REMOVE_MESSAGE, PREPARE, COMMIT and ROLLBACK
MESSAGE_DESTINATION: Final = 2
MESSAGE_ID: Final = 3
MESSAGE_FRAME: Final = 4
ACK_SUBSCRIPTION_KEY: Final = 5
UPDATED_MESSAGE: Final = 1
DESTINATION: Final = 1  # of REMOVE_DESTINATION and SUBSCRIPTION
DESTINATION_TYPE: Final = 1
DESTINATION_NAME: Final = 2
SUBSCRIPTION_KEY: Final = 2
SUBSCRIPTION_IS_RETROACTIVE: Final = 3
SUBSCRIPTION_FRAME: Final = 4
TRANSACTION_XID: Final = 2
XID_FORMAT: Final = 1
XID_BRANCH: Final = 2
XID_GLOBAL_ID: Final = 3
REWRITTEN_SOURCE_FILE: Final = 1
JOB_SCHEDULER: Final = 1
JOB_ID: Final = 2
JOB_CRON: Final = 4
JOB_REPEAT: Final = 7
JOB_FRAME: Final = 8
JOB_DUE_TIME: Final = 9
JOB_PREVIOUS_DUE_TIME: Final = 3  # of RESCHEDULE_JOB and REMOVE_JOB
JOB_NEXT_DUE_TIME: Final = 4
JOBS_START_TIME: Final = 2
JOBS_END_TIME: Final = 3


def decode_command(record: bytes) -> ProtobufMessage:
    """Decode a journal record: the command type in `record[0]`, a length, and the fields."""
    size_bytes, offset = read_varint(record, 1)
    if offset + size_bytes != len(record):
        raise ValueError(f"a command of {size_bytes} bytes does not fill its record of {len(record)} bytes")
    return ProtobufMessage(record, offset, len(record))
