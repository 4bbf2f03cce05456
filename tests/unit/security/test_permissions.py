"""Evaluation of grants by AccessControlList."""

import pytest

from zbroker.config.security import Grant, SecuritySettings
from zbroker.config.settings import DeadLetterSettings, DestinationPolicy, Settings
from zbroker.model.destination import parse_destination
from zbroker.security.acl import AccessControlList, Permission
from zbroker.security.user_registry import Principal

ANN = Principal("ann", frozenset({"staff"}))


def may_read(destination, *granted, other_grants=(), **settings):
    grants = [Grant(name, read=("staff",)) for name in granted] + [
        Grant(name, read=("board",)) for name in other_grants
    ]
    acl = AccessControlList(Settings(security=SecuritySettings(rights=tuple(grants)), **settings))
    return not acl.get_denial_reason(ANN, Permission.READ, parse_destination(destination))


@pytest.mark.parametrize(
    ("granted", "destination", "allowed"),
    [
        ("a.>", "a", True),
        ("a.>", "a.b.c", True),
        ("a.>", "a.>", True),
        ("a.>", "a.*.c", True),
        ("a.>", ">", False),
        ("a.>", "*.b", False),
        ("a.>", "topic://a.b", False),
        ("a.*", "a.*", True),
        ("a.*", "a.>", False),
        ("a.*.>", "a.>", False),
        ("*.>", "a.>", True),
        ("a.b", "a.*", False),
        ("a,b", "b,a", True),
        ("a", "a,b", False),
        ("a", "a,topic://a", False),
        ("a", "temp-queue://x,queue://b", False),
        ("a", "temp-queue://x", True),
    ],
)
def test_a_grant_must_cover_all_of_a_destination(granted, destination, allowed):
    assert may_read(destination, granted) is allowed


def test_grants_are_additive_and_permissions_are_independent():
    grants = (Grant(">", write=("*",)), Grant("a.>", read=("staff",)), Grant("a.b", read=("board",)))
    acl = AccessControlList(Settings(security=SecuritySettings(rights=grants)))
    assert [
        permission for permission in Permission if acl.get_denial_reason(ANN, permission, parse_destination("a.b"))
    ] == [Permission.ADMIN]


def test_temporary_destinations_are_restricted_once_a_grant_names_them():
    assert not may_read("temp-queue://x", ">", other_grants=["temp-queue://>"])
    assert may_read("temp-queue://x", "temp-queue://>")


@pytest.mark.parametrize(
    ("granted", "allowed"),
    [
        ([">"], False),
        (["Consumer.A.>"], False),
        (["Consumer.A.>", "topic://VirtualTopic.pay"], True),
        (["Consumer.*.VirtualTopic.>"], True),
    ],
)
def test_a_virtual_topics_queue_needs_the_topic_or_a_grant_that_names_it(granted, allowed):
    assert may_read("Consumer.A.VirtualTopic.pay", *granted) is allowed


def test_wildcard_grant_excludes_dead_letters_of_unreadable_destinations():
    assert not may_read("ActiveMQ.DLQ", ">", other_grants=["topic://pay"])
    assert may_read("ActiveMQ.DLQ", ">", "topic://>", other_grants=["topic://pay"])
    assert may_read("ActiveMQ.DLQ", ">", other_grants=["topic://ActiveMQ.Advisory.>"])
    assert may_read("ActiveMQ.DLQ", "ActiveMQ.DLQ", other_grants=["topic://pay"])
    policies = (DestinationPolicy("topic://>", dead_letters=DeadLetterSettings("individual")),)
    assert not may_read("ActiveMQ.DLQ.Topic.pay", ">", "topic://news", policies=policies)
    assert may_read("ActiveMQ.DLQ.Topic.news", ">", "topic://news", policies=policies)


@pytest.mark.parametrize("dead_letter_queue", ["ActiveMQ.DLQ", "ActiveMQ.DLQ.Queue.Consumer.A.VirtualTopic.pay"])
@pytest.mark.parametrize("other_grants", ["Consumer.*.VirtualTopic.>", "Consumer.A.VirtualTopic.pay"])
def test_dead_letters_of_an_unreadable_virtual_topic_are_denied(dead_letter_queue, other_grants):
    policies = (DestinationPolicy(">", dead_letters=DeadLetterSettings("individual")),)
    assert not may_read(dead_letter_queue, ">", other_grants=[other_grants], policies=policies)
    assert may_read(dead_letter_queue, ">", "topic://VirtualTopic.>", other_grants=[other_grants], policies=policies)
