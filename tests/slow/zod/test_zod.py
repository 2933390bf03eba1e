"""What zod accepts, the model may write unchanged under the schema that zod writes."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.copied_values import TEXTS, comes_through
from tests.support.exchanges import scripted_server
from tests.support.node import node_modules

TYPES = [
    *("z.iso.date()", "z.iso.time()", "z.iso.datetime()", "z.iso.datetime({local: true, offset: true})"),
    *("z.iso.duration()", "z.url()", "z.email()", "z.hostname()", "z.ipv4()", "z.ipv6()", "z.uuid()", "z.base64()"),
    *(r"z.string().regex(/^\w+$/)", r"z.string().regex(/^\W+$/)", r"z.string().regex(/^[^\d\s]+$/)"),
    *(r"z.string().regex(/^\p{L}+$/u)", r"z.string().regex(/^\S+$/)", "z.string().startsWith('a')", "z.emoji()"),
]


@pytest.fixture(scope="module")
def server(models):
    with scripted_server(models) as server:
        yield server


@pytest.mark.parametrize("kind", TYPES)
def test_a_value_that_zod_accepts_comes_through(server, kind):
    program = f"""
        const z = require("zod"), kind = {kind};
        // Its pattern for IPv6 is narrower than its parser.
        const schema = z.toJSONSchema(kind), meant = (text) => schema.format != "ipv6" || text.match(schema.pattern);
        const good = {json.dumps(TEXTS)}.filter((text) => kind.safeParse(text).success && meant(text));
        console.log(JSON.stringify([schema, good]));
    """
    environment = os.environ | {"NODE_PATH": str(node_modules(Path(__file__).parent))}
    schema, good = json.loads(subprocess.check_output(["node", "-e", program], env=environment))

    assert good
    assert [text for text in good if not comes_through(server, schema, text)] == []
