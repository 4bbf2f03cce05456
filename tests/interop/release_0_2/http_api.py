"""Calls the HTTP API of a test broker of either version."""

import json
import urllib.request

from tests.support.broker import TIMEOUT_S


def call_api(broker, path, **fields):
    """GET `/api/PATH`, or POST `fields` to it, and return the decoded response."""
    body = json.dumps(fields).encode() if fields else None
    request = urllib.request.Request(f"{broker.http_uri}/api/{path}", body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=TIMEOUT_S) as response:
        return json.load(response)


def count_in_doubt_messages(broker):
    return sum(entry["messages"] for entry in call_api(broker, "network")["in_doubt"])
