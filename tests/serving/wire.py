"""Raw HTTP helpers, for testing the details that the OpenAI SDK would hide."""

import json
import socket

import httpx

from ltserve.serving.access import Keys
from ltserve.serving.http.app import create_app
from ltserve.serving.http.origins import OriginPolicy
from ltserve.serving.lifecycle import Lifecycle
from ltserve.spec.options import ServerOptions

HI = [{"role": "user", "content": "Hi"}]
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
ROUTES = [
    (method, route.path)
    for route in create_app(Lifecycle(), Keys(None, None), None, OriginPolicy(ServerOptions())).routes
    for method in route.methods
]


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def events(text):
    *blocks, done, end = text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    assert all(block.startswith("data: ") for block in blocks)
    return [json.loads(block.removeprefix("data: ")) for block in blocks]


def stream(server, path, **body):
    response = server.http.post(path, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    return events(response.text)


def deltas(chunks, index=0):
    return [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def open_stream(server, **body):
    """Start a streamed completion, and return once its status has arrived, with the body unread."""
    request = server.http.build_request("POST", COMPLETIONS, json=body | {"stream": True})
    return server.http.send(request, stream=True)


def connect(server):
    url = httpx.URL(server.url)
    return socket.create_connection((url.host, url.port), timeout=30)


def send_only(server, **body):
    """Send a completion request and return the socket, so that the test can disconnect by closing it."""
    data = json.dumps(body).encode()
    client = connect(server)
    client.sendall(
        b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%s" % (len(data), data)
    )
    return client
