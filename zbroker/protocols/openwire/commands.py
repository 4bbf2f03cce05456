"""Declares the layout of every supported OpenWire structure. The encoder and decoder are driven by this table."""

from typing import Final

from zbroker.protocols.openwire.layout import StructLayout

LAYOUTS_BY_CODE: Final[list[StructLayout | None]] = [None] * 256


def _define_struct(code: int, name: str, field_spec: str) -> StructLayout:
    layout = LAYOUTS_BY_CODE[code] = StructLayout(code, name, field_spec)
    return layout


def _define_command(code: int, name: str, field_spec: str = "") -> StructLayout:
    return _define_struct(code, name, f"command_id:int response_required:bool {field_spec}")


# Names and identifiers

QUEUE: Final = _define_struct(100, "ActiveMQQueue", "name:string")
TOPIC: Final = _define_struct(101, "ActiveMQTopic", "name:string")
TEMP_QUEUE: Final = _define_struct(102, "ActiveMQTempQueue", "name:string")
TEMP_TOPIC: Final = _define_struct(103, "ActiveMQTempTopic", "name:string")
MESSAGE_ID: Final = _define_struct(
    110, "MessageId", "text_view:string@10 producer_id:struct producer_sequence:long broker_sequence:long"
)
LOCAL_TRANSACTION_ID: Final = _define_struct(111, "LocalTransactionId", "value:long connection_id:struct")
XA_TRANSACTION_ID: Final = _define_struct(
    112, "XATransactionId", "format_id:int global_id:bytes branch_qualifier:bytes"
)
CONNECTION_ID: Final = _define_struct(120, "ConnectionId", "value:string")
SESSION_ID: Final = _define_struct(121, "SessionId", "connection_id:string value:long")
CONSUMER_ID: Final = _define_struct(122, "ConsumerId", "connection_id:string session_id:long value:long")
PRODUCER_ID: Final = _define_struct(123, "ProducerId", "connection_id:string value:long session_id:long")
BROKER_ID: Final = _define_struct(124, "BrokerId", "value:string")

# Connection commands

WIRE_FORMAT_INFO: Final = _define_struct(1, "WireFormatInfo", "magic:long version:int properties:bytes")
BROKER_INFO: Final = _define_command(
    2,
    "BrokerInfo",
    """broker_id:struct broker_url:string peer_broker_infos:array broker_name:string slave_broker:bool
    master_broker:bool fault_tolerant_configuration:bool duplex_connection:bool@2 network_connection:bool@2
    connection_id:long@2 broker_upload_url:string@3 network_properties:string@3""",
)
CONNECTION_INFO: Final = _define_command(
    3,
    "ConnectionInfo",
    """connection_id:struct client_id:string password:string user_name:string broker_path:array
    broker_master_connector:bool manageable:bool client_master:bool@2 fault_tolerant:bool@6
    failover_reconnect:bool@6 client_ip:string@8""",
)
SESSION_INFO: Final = _define_command(4, "SessionInfo", "session_id:struct")
KEEP_ALIVE_INFO: Final = _define_command(10, "KeepAliveInfo")
SHUTDOWN_INFO: Final = _define_command(11, "ShutdownInfo")
REMOVE_INFO: Final = _define_command(12, "RemoveInfo", "object_id:struct last_delivered_sequence_id:long@5")
CONTROL_COMMAND: Final = _define_command(14, "ControlCommand", "command:string")
FLUSH_COMMAND: Final = _define_command(15, "FlushCommand")
CONNECTION_ERROR: Final = _define_command(16, "ConnectionError", "exception:throwable connection_id:struct")
CONNECTION_CONTROL: Final = _define_command(
    18,
    "ConnectionControl",
    """close:bool exit:bool fault_tolerant:bool resume:bool suspend:bool connected_brokers:string@6
    reconnect_to:string@6 rebalance_connection:bool@6 token:bytes@8""",
)

RESPONSE: Final = _define_command(30, "Response", "correlation_id:int")
EXCEPTION_RESPONSE: Final = _define_command(31, "ExceptionResponse", "correlation_id:int exception:throwable")
DATA_RESPONSE: Final = _define_command(32, "DataResponse", "correlation_id:int data:struct")
DATA_ARRAY_RESPONSE: Final = _define_command(33, "DataArrayResponse", "correlation_id:int data:array")
INTEGER_RESPONSE: Final = _define_command(34, "IntegerResponse", "correlation_id:int result:int")

# Producers, consumers, destinations and transactions

CONSUMER_INFO: Final = _define_command(
    5,
    "ConsumerInfo",
    """consumer_id:struct browser:bool destination:struct prefetch_size:int maximum_pending_message_limit:int
    dispatch_async:bool selector:string client_id:string@10 subscription_name:string no_local:bool exclusive:bool
    retroactive:bool priority:byte broker_path:array additional_predicate:struct network_subscription:bool
    optimized_acknowledge:bool no_range_acks:bool network_consumer_path:array@4""",
)
PRODUCER_INFO: Final = _define_command(
    6,
    "ProducerInfo",
    "producer_id:struct destination:struct broker_path:array dispatch_async:bool@2 window_size:int@3",
)
TRANSACTION_INFO: Final = _define_command(7, "TransactionInfo", "connection_id:struct transaction_id:struct type:byte")
DESTINATION_INFO: Final = _define_command(
    8, "DestinationInfo", "connection_id:struct destination:struct operation_type:byte timeout:long broker_path:array"
)
REMOVE_SUBSCRIPTION_INFO: Final = _define_command(
    9, "RemoveSubscriptionInfo", "connection_id:struct subscription_name:string client_id:string"
)
CONSUMER_CONTROL: Final = _define_command(
    17,
    "ConsumerControl",
    "destination:struct@6 close:bool consumer_id:struct prefetch:int flush:bool@2 start:bool@2 stop:bool@2",
)
PRODUCER_ACK: Final = _define_command(19, "ProducerAck", "producer_id:struct size:int")
MESSAGE_PULL: Final = _define_command(
    20, "MessagePull", "consumer_id:struct destination:struct timeout:long correlation_id:string@3 message_id:struct@3"
)

# Messages

MESSAGE_DISPATCH: Final = _define_command(
    21, "MessageDispatch", "consumer_id:struct destination:struct message:struct redelivery_counter:int"
)
MESSAGE_ACK: Final = _define_command(
    22,
    "MessageAck",
    """destination:struct transaction_id:struct consumer_id:struct ack_type:byte first_message_id:struct
    last_message_id:struct message_count:int poison_cause:throwable@7""",
)

_MESSAGE_FIELDS: Final = """
    producer_id:struct destination:struct transaction_id:struct original_destination:struct message_id:struct
    original_transaction_id:struct group_id:string group_sequence:int correlation_id:string persistent:bool
    expiration:long priority:byte reply_to:struct timestamp:long type:string content:bytes properties:bytes
    data_structure:struct target_consumer_id:struct compressed:bool redelivery_counter:int broker_path:array
    arrival:long user_id:string received_by_bridge:bool droppable:bool@2 cluster:array@3 broker_in_time:long@3
    broker_out_time:long@3 first_in_group:bool@10"""

MESSAGE: Final = _define_command(23, "ActiveMQMessage", _MESSAGE_FIELDS)
BYTES_MESSAGE: Final = _define_command(24, "ActiveMQBytesMessage", _MESSAGE_FIELDS)
MAP_MESSAGE: Final = _define_command(25, "ActiveMQMapMessage", _MESSAGE_FIELDS)
OBJECT_MESSAGE: Final = _define_command(26, "ActiveMQObjectMessage", _MESSAGE_FIELDS)
STREAM_MESSAGE: Final = _define_command(27, "ActiveMQStreamMessage", _MESSAGE_FIELDS)
TEXT_MESSAGE: Final = _define_command(28, "ActiveMQTextMessage", _MESSAGE_FIELDS)
BLOB_MESSAGE: Final = _define_command(
    29, "ActiveMQBlobMessage", _MESSAGE_FIELDS + " blob_url:string@3 mime_type:string@3 deleted_by_broker:bool@3"
)

# Sent only by another broker's network connector

SUBSCRIPTION_INFO: Final = _define_struct(
    55,
    "SubscriptionInfo",
    """client_id:string destination:struct selector:string subscription_name:string
    subscribed_destination:struct@3 no_local:bool@11""",
)
MESSAGE_DISPATCH_NOTIFICATION: Final = _define_command(
    90,
    "MessageDispatchNotification",
    "consumer_id:struct destination:struct delivery_sequence_id:long message_id:struct",
)
NETWORK_BRIDGE_FILTER: Final = _define_struct(
    91, "NetworkBridgeFilter", "network_ttl:int@1-9 network_broker_id:struct message_ttl:int@10 consumer_ttl:int@10"
)
BROKER_SUBSCRIPTION_INFO: Final = _define_command(
    92, "BrokerSubscriptionInfo", "broker_id:struct broker_name:string subscription_infos:array"
)
