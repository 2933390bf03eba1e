"""Values that a model might copy, and whether one reaches the client unchanged under a schema."""

import json

from tests.support.exchanges import CHAT, chat_body

TEXTS = [
    *("2024-02-29", "2024-02-29T09:30:00", "2024-02-29 09:30", "2024-02-29T09:30:00.125Z", "2024-02-29T09:30+0530"),
    *("2024-02-29T09:30:00-08:00", "09:30", "09:30:00", "09:30:00.5Z", "09:30:00+01:00"),
    *("PT1.5S", "P1Y2M", "P2W", "-P1DT12H", "PT0,5H", "P1W2D", "2 days, 01:00:00", "36:00:00"),
    *("https://köln.example/Köln?q=a b#ü", "https://example.com/a|b{c}", "mailto:a@example.com", "urn:x:y"),
    *("a+b@example.com", "jörg@müller.example", "o'neil@example.com", "example.com", "example.com."),
    *("192.0.2.1", "2001:db8::1", "fe80::1%eth0", "::ffff:192.0.2.1"),
    *("9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d", "9B1DEB4D3B7D4BAD9BDD2B0D7B3DCB6D"),
    *("Zürich", "東京", "a_b", "a-b", "٤٢", "42", "a\xa0b", "a\x85b", "ü!", "😀", "aGk="),
]


def comes_through(server, schema, value):
    """Through the grammar and the check, under a strict format. `server` is a scripted one."""
    server.script.reply = json.dumps({"v": value}, ensure_ascii=False)
    whole = {"type": "object", "properties": {"v": schema}, "required": ["v"], "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": whole, "strict": True}}
    reply = server.http.post(CHAT, json=chat_body(response_format=form, max_tokens=100))
    return reply.is_success and reply.json()["choices"][0]["message"]["content"] == server.script.reply
