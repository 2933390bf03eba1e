"""Streams and errors in the shape of Ollama's API: lines of JSON."""

from server.api.framing import Framing, json_line

FRAMING = Framing(
    ("/api/",),
    lambda error: {"error": error.message},
    lambda error: json_line({"error": error.message}),
    stream_type="application/x-ndjson",
    statuses={"model_not_found": 404, "queue_full": 503},
)
