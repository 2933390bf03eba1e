"""What pydantic accepts, the model may write unchanged under the schema that pydantic writes."""

import datetime
import ipaddress
import uuid
from contextlib import suppress
from typing import Annotated

import pytest
from pydantic import UUID4, AnyUrl, Field, HttpUrl, TypeAdapter, ValidationError

from tests.support.copied_values import TEXTS, comes_through

PATTERNS = (r"^\w+$", r"^\d+$", r"^\W+$", r"^[^\W\d]{1,64}$", r"^a\sb$", r"^\S+$", r"\b\w\b")
TYPES = [
    *(datetime.datetime, datetime.time, datetime.timedelta, AnyUrl, HttpUrl, uuid.UUID, UUID4),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, *(Annotated[str, Field(pattern=each)] for each in PATTERNS)),
]


def accepted(adapter):
    for text in TEXTS:
        with suppress(ValidationError):
            adapter.validate_python(text)
            yield text


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: str(list(TypeAdapter(kind).json_schema().values())))
def test_a_value_that_pydantic_accepts_comes_through(server, kind):
    adapter = TypeAdapter(kind)
    # It also reads a number as seconds, which is no spelling of a time.
    good = [text for text in accepted(adapter) if text != "42" or "pattern" in adapter.json_schema()]

    assert good
    assert [text for text in good if not comes_through(server, adapter.json_schema(), text)] == []


def test_a_pattern_beats_a_format(server):
    schema = {"type": "string", "format": "time", "pattern": r"^\d\dh$"}

    assert comes_through(server, schema, "09h")
    assert not comes_through(server, schema, "09:30:00Z")
