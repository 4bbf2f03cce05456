"""Admin requests with a selector yield within a page, and still visit each message once."""

import itertools
from collections import Counter

import pytest

from tests.support.simulated_admin import run_to_completion, send_admin_request
from tests.support.simulated_network import SimulatedNetwork
from tests.support.simulator import Simulator
from tests.support.stomp_memory_client import encode_stomp_frame
from zbroker.eventloop.run_queue import RunQueue
from zbroker.management import requests
from zbroker.management.matching import MessageMatcher

MESSAGE_COUNT = 200


@pytest.mark.parametrize("action", ["count", "browse", "purge", "move"])
def test_a_selector_scan_yields_within_a_page(action, monkeypatch):
    monkeypatch.setattr(Simulator, "slice_check_interval", 1)
    brokers = SimulatedNetwork("a>b")
    frames = [encode_stomp_frame("SEND", destination="/queue/q", n=index % 2) for index in range(MESSAGE_COUNT)]
    brokers.connect_client("a").send_bytes(*frames)
    brokers.send("a", "/queue/target", "x")
    simulator = brokers.simulators["a"]
    entry = simulator.workers[0].catalog.entries["queue://q"]
    iteration_numbers, current_iteration, evaluation_counts = itertools.count(), [0], Counter()
    run, matches = RunQueue.run, MessageMatcher.matches

    def count_iteration(run_queue):
        current_iteration[0] = next(iteration_numbers)
        run(run_queue)

    def count_evaluation(*arguments):
        evaluation_counts[current_iteration[0]] += 1
        return matches(*arguments)

    monkeypatch.setattr(RunQueue, "run", count_iteration)
    monkeypatch.setattr(MessageMatcher, "matches", count_evaluation)
    message_filter = requests.MessageFilter("n = '1'")
    if action == "count":
        request = requests.CountMatches(entry.queue_id, message_filter, None)
    elif action == "browse":
        request = requests.BrowseMessages(entry.queue_id, message_filter, MESSAGE_COUNT, 0, False, (0, 0))
    else:
        request = requests.RemoveMessages(action, entry.queue_id, "q", message_filter, None, "queue://target")
    response_type = requests.BrowsePage if action == "browse" else requests.RemovalResult
    response = run_to_completion(simulator, send_admin_request(simulator, entry.worker_index, request, response_type))
    assert (len(response.items) if action == "browse" else response.count) == MESSAGE_COUNT // 2
    assert evaluation_counts.total() == MESSAGE_COUNT
    assert max(evaluation_counts.values()) < 20
