"""Pins the wire tags of replication messages, which replicas of different versions exchange."""

from zbroker.replication.messages import ReplicationMessage


def test_tags_are_those_of_release_0_2():
    tags = {
        message_type.__name__: message_type.__struct_config__.tag
        for message_type in ReplicationMessage.__subclasses__()
    }
    assert tags == {
        "FollowerHello": "Hello",
        "FollowerAck": "Ack",
        "StatusRequest": "AskStatus",
        "StepDownRequest": "AskStepDown",
        "LeaderResponse": "Reply",
        "Diverged": "Diverged",
        "BeginCatchUp": "Begin",
        "ReuseChunk": "Reuse",
        "FileCopied": "Copied",
        "SwitchJournal": "Switch",
        "CreateFile": "Create",
        "WriteFile": "Write",
        "TruncateFile": "Truncate",
        "RenameFile": "Rename",
        "RemoveFile": "Remove",
        "SyncFile": "Sync",
        "Heartbeat": "Beat",
    }
