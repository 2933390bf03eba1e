from server.models import DEFAULT_MODEL, pull
from tests.support.servers import process


def test_the_135m_drafts_for_the_default_model(smollm):
    flags = ("-m", pull(DEFAULT_MODEL), "-md", smollm, "-c", 1024, "--spec-type", "draft-simple")
    question = {"role": "user", "content": "List the first five months of the year, separated by commas."}
    with process(*flags, "--spec-policy", "fixed") as server:
        body = {"messages": [question], "temperature": 0, "max_tokens": 32}
        drafted = server.http.post("/v1/chat/completions", json=body).json()
        plain = server.http.post("/v1/chat/completions", json={**body, "speculative": False}).json()

    for reply in (drafted, plain):
        assert "January, February, March, April" in reply["choices"][0]["message"]["content"]
    assert drafted["timings"]["draft_n_accepted"] >= drafted["timings"]["draft_n"] / 3 > 0
    assert not plain["timings"].get("draft_n")
