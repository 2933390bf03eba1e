"""What llama-server's clients send and read. `make test-peer` runs its own tests."""

import pytest

from tests.support.agents import TEMPLATE, thought
from tests.support.exchanges import CHAT, chat, chat_body, ok, refusal, scripted_server, streamed, text_of, user


@pytest.fixture(scope="module")
def server(models):
    settings = {
        "chat_template": TEMPLATE,
        "webui": False,
        "cors_origins": ("vscode-webview://*", "https://*.a.example"),
    }
    with scripted_server(models, engine={"ctx_size": 256}, **settings) as server:
        yield server


def rendered(server, *messages, **fields):
    return ok(server.http.post("/apply-template", json={"messages": messages, **fields}))["prompt"]


def test_the_generation_prompt_can_be_left_out(server):
    assert rendered(server, user("hi"), add_generation_prompt=False) == "<|im_start|>user\nhi<|im_end|>\n"


def test_continue_final_message_says_whether_the_thought_is_over(server):
    messages = [user("hi"), {"role": "assistant", "reasoning_content": "Hm."}]
    assert rendered(server, *messages, continue_final_message="reasoning_content").endswith("<think>\nHm.")
    assert rendered(server, *messages, continue_final_message="content").endswith("Hm.\n</think>\n\n")
    for fields in ({"messages": messages, "add_generation_prompt": True}, {}):
        response = server.http.post(CHAT, json=chat_body(continue_final_message=True, **fields))
        assert refusal(response)["param"] == "continue_final_message"


def test_a_request_chooses_where_thoughts_go_and_how_a_budget_ends_them(server):
    server.script.reply = thought("Hm.") + "Yes"
    assert text_of(chat(server)) == "Yes"
    assert text_of(chat(server, reasoning_format="none")) == "<think>Hm.</think>Yes"
    reply = chat(server, reasoning_budget_tokens=2, reasoning_budget_message=" Enough", max_tokens=30)
    assert reply["choices"][0]["message"]["reasoning_content"].endswith(" Enough")


def test_a_stream_opens_with_null_content_and_can_time_each_chunk(server):
    server.script.reply = "Yes"
    first, *rest = chunks = streamed(server, chat_body(timings_per_token=True))
    assert (first["choices"][0]["delta"], "timings" in first) == ({"role": "assistant", "content": None}, False)
    counts = [chunk["timings"]["predicted_n"] for chunk in rest]
    assert counts == sorted(counts) and counts[0] > 0 and counts[-1] == 4
    assert {chunk["system_fingerprint"] for chunk in chunks} == {chat(server)["system_fingerprint"]}


def test_a_native_reply_says_what_was_asked_and_whether_it_filled_the_context(server):
    def complete(**fields):
        return ok(server.http.post("/completion", json={"prompt": {"prompt_string": "Go"}, **fields}))

    server.script.reply = "a\n" + "b" * 300
    cut, limited = complete(), complete(n_predict=1, top_k=7, id_slot=2)
    assert (cut["truncated"], cut["has_new_line"], cut["prompt"]) == (True, True, "Go")
    assert (limited["truncated"], limited["has_new_line"], limited["id_slot"]) == (False, False, 2)
    chosen = complete(n_predict=1, top_k=7, response_fields=["content", "generation_settings/top_k", "no/such"])
    assert chosen == {"content": "a", "generation_settings/top_k": 7}
    assert "<|im_start|>user\nhi" in chat(server, max_tokens=1, verbose=True)["__verbose"]["prompt"]


def test_props_says_what_the_template_can_show(server):
    caps = ok(server.http.get("/props"))["chat_template_caps"]
    assert (caps["supports_tools"], caps["supports_typed_content"]) == (True, False)


def test_tokenize_reads_vllms_name_for_the_text(server):
    assert ok(server.http.post("/tokenize", json={"prompt": "ab"})) == {"tokens": [97, 98]}


def test_no_webui_serves_no_page(server):
    assert [server.http.get(path).status_code for path in ("/", "/static/main.js", "/health")] == [404, 404, 200]


@pytest.mark.parametrize("origin", ["vscode-webview://1x8f0", "https://chat.a.example"])
def test_a_wildcard_allows_origins_with_a_random_part(server, origin):
    response = server.http.get("/props", headers={"origin": origin})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin)


@pytest.mark.parametrize("origin", ["https://chat.a.example.org", "https://chat-a.example", "http://chat.a.example"])
def test_a_refusal_names_the_origin_and_the_setting_that_would_allow_it(server, origin):
    response = server.http.get("/props", headers={"origin": origin})
    assert "access-control-allow-origin" not in response.headers
    assert all(words in refusal(response, 403)["message"] for words in (origin, "--cors-origins"))
