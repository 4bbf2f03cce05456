"""A broker process with an HTTP listener, and a minimal client for its API."""

import json
from base64 import b64encode
from contextlib import closing
from http.client import HTTPConnection
from typing import NamedTuple
from urllib.parse import urlencode

from tests.support.broker import TIMEOUT_S, RunningBroker, wait_until
from tests.support.stomp_socket_client import StompConnectionFactory


class HttpResponse(NamedTuple):
    """The status, headers and complete body of an HTTP response."""

    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error_message(self):
        return self.json["error"]["message"]


def build_basic_auth_header(user, password):
    return {"Authorization": f"Basic {b64encode(f'{user}:{password}'.encode()).decode()}"}


class AdminBroker(RunningBroker):
    """A running broker with helpers for its HTTP API, and a factory for STOMP connections."""

    def __init__(self, directory, workers=3, config="", **options):
        super().__init__(directory, workers, config, http=True, **options)
        self.stomp = StompConnectionFactory(self.stomp_port)

    def start(self):
        super().start()
        wait_until(lambda: self.request("GET", "/ready").status == 200, "readiness")
        return self

    def __exit__(self, *exception_info):
        self.stomp.close()
        super().__exit__(*exception_info)

    def request(self, method, path, body=None, headers=None):
        with closing(HTTPConnection(self.host, self.http_port, TIMEOUT_S)) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return HttpResponse(response.status, response.headers, response.read())

    def get(self, path, headers=None, **parameters):
        return self.request("GET", f"/api/{path}?{urlencode(parameters)}", None, headers)

    def post(self, path, headers=None, **fields):
        headers = {"Content-Type": "application/json", **(headers or {})}
        return self.request("POST", f"/api/{path}", json.dumps(fields), headers)

    def get_json(self, path, **parameters):
        return _parse_ok_response(self.get(path, **parameters))

    def post_json(self, path, **fields):
        return _parse_ok_response(self.post(path, **fields))

    def get_destination_stats(self, destination):
        [row] = self.get_json("destinations", destination=destination)["items"]
        return row

    def list_bodies(self, destination, **parameters):
        return [item["body"] for item in self.get_json("messages", destination=destination, **parameters)["items"]]

    def get_diagnostics(self, destination):
        """Return the concatenated texts of the `/api/why` findings, by code."""
        texts = {}
        for finding in self.get_json("why", destination=destination)["findings"]:
            texts[finding["code"]] = texts.get(finding["code"], "") + finding["text"]
        return texts


def _parse_ok_response(response):
    assert response.status == 200, response.body
    return response.json
