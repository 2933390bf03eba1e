"""Short ways to talk to a server over HTTP, and a scripted server whose reply a test can set."""

import json
import socket
from contextlib import contextmanager
from urllib.parse import urlsplit

import openai

from tests.support.scripted import scripted_engine
from tests.support.servers import PATIENCE, client_for, running, wait_until

CHAT = "/v1/chat/completions"


def user(content):
    return {"role": "user", "content": content}


def chat_body(content="hi", **fields):
    return {"model": "any", "messages": [user(content)], **fields}


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def chat(server, content="hi", **fields):
    return ok(server.http.post(CHAT, json=chat_body(content, **fields)))


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


def data_of(lines):
    """The JSON of each event in a stream."""
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def streamed(server, body, path=CHAT):
    response = server.http.post(path, json={**body, "stream": True})
    assert response.status_code == 200, response.text
    return list(data_of(response.text.splitlines()))


def deltas(chunks, name="content", index=0):
    choices = (choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index)
    return [choice["delta"][name] for choice in choices if choice["delta"].get(name)]


def finish_reasons(chunks):
    return [choice["finish_reason"] for chunk in chunks for choice in chunk["choices"] if choice["finish_reason"]]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]


def sdk(server, key="none"):
    options = {"max_retries": 0, "_strict_response_validation": True}
    http = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, http_client=http, **options)


def connect(server, receive_buffer=None):
    connection = socket.socket()
    connection.settimeout(PATIENCE)
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", urlsplit(server.url).port))
    return connection


def raw_request(body, path=CHAT, headers=""):
    data = json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {len(data)}\r\n\r\n".encode() + data


@contextmanager
def unread_request(server, body, path=CHAT, **options):
    """Send a request and read nothing. Leaving the block disconnects."""
    with connect(server, **options) as connection:
        connection.sendall(raw_request(body, path))
        yield connection


def load_of(server):
    """How many requests are in slots, and how many wait for one."""
    status = ok(server.http.get("/status"))
    return sum(slot["is_processing"] for slot in status["slots"]), status["queue"]["waiting"]


def wait_for_load(server, busy, waiting=0):
    wait_until(lambda: load_of(server) == (busy, waiting), f"{busy} busy slots and {waiting} waiting", timeout=30)


class Script:
    def __init__(self, reply):
        self.reply = reply

    def __call__(self, prompt):
        return self.reply


@contextmanager
def scripted_server(models, reply="Hello there.", *, engine=None, **settings):
    """Its tokens are bytes. Set `.script.reply` to change what it says; `.prompts` are those that it has met."""
    script = Script(reply)
    model = scripted_engine(models / "llama.gguf", script, **(engine or {}))
    with running(model, **settings) as server:
        server.script, server.prompts, server.target = script, model.prompts, model.target
        yield server


def keyed_client(server, key):
    return client_for(server.url, headers={"authorization": f"Bearer {key}"})
