"""Images through every protocol, on the generated hybrid with M-RoPE."""

import base64
import socket
import threading

import pytest
from PIL import Image

from server.cache.format import read_head
from tests.support.agents import TEMPLATE, anthropic_sdk
from tests.support.exchanges import CHAT, chat, chat_body, ok, refusal, sdk, text_of, unread_request, user
from tests.support.images import as_file, data_url, noise, picture
from tests.support.servers import running, wait_until

FILE, OTHER = noise(96, 64), noise(96, 64, seed=1)
DATA = base64.b64encode(FILE).decode()
CELLS = 96
SHORT = {"temperature": 0, "max_tokens": 12}


def serving(models, **settings):
    files = {"model": models / "qwen35.gguf", "mmproj": models / "mmproj-qwen.gguf"}
    return running(**files, **{"chat_template": TEMPLATE, "ctx_size": 2048, "reasoning": "off", **settings})


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    folder = outside / "media"
    folder.mkdir()
    for path in (outside / "secret.png", folder / "a b.png"):
        path.write_bytes(FILE)
    (folder / "link.png").symlink_to(outside / "secret.png")
    return folder


@pytest.fixture(scope="module")
def server(models, media):
    with serving(models, media_path=media) as server:
        yield server


def encoded(server):
    return server.service.engine.vision.tiles_encoded


def ask(server, url, question="What is it?", **fields):
    return chat(server, [picture(url), question], **SHORT, **fields)


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_server_says_that_it_reads_images(server):
    assert ok(server.http.get("/props"))["modalities"]["vision"]
    assert "multimodal" in ok(server.http.get("/v1/models"))["models"][0]["capabilities"]


def test_every_protocol_and_spelling_shows_the_model_the_same_image(server):
    url, source = data_url(FILE), {"type": "base64", "media_type": "image/png", "data": DATA}
    wanted = text_of(ask(server, url))
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What is it?"}]
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What is it?"}]
    wrapped = base64.encodebytes(FILE).decode()
    as_webp = as_file(Image.open(server.service.settings.media_path / "a b.png"), "WEBP", lossless=True)
    before = encoded(server)

    texts = [
        sdk(server).responses.create(model="m", input=[user(parts)], temperature=0, max_output_tokens=12).output_text,
        anthropic_sdk(server)
        .messages.create(model="m", messages=[user(blocks)], max_tokens=12, extra_body={"temperature": 0})
        .content[0]
        .text,
        text_of(ok(server.http.post(CHAT, json={"messages": [{**user("What is it?"), "images": [DATA]}], **SHORT}))),
        text_of(chat(server, [{"type": "file", "file": {"file_data": url}}, "What is it?"], **SHORT)),
        *(text_of(ask(server, each)) for each in (DATA, wrapped, data_url(as_webp))),
        *(text_of(ask(server, f"file://{name}")) for name in ("a%20b.png", "/a%20b.png")),
    ]

    assert texts == [wanted] * len(texts)
    assert encoded(server) == before
    assert text_of(ask(server, data_url(OTHER))) != wanted


def test_an_image_in_a_tools_result_is_seen_in_every_protocol(server):
    def fresh(seed):
        return base64.b64encode(noise(96, 64, seed)).decode()

    function, before = {"name": "look", "arguments": "{}"}, encoded(server)
    calling = {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": function}]}
    result = {"role": "tool", "tool_call_id": "c", "content": [picture(fresh(11))]}
    output = {
        "type": "function_call_output",
        "call_id": "c",
        "output": [{"type": "input_image", "image_url": fresh(12)}],
    }
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": fresh(13)}}
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}

    sdk(server).chat.completions.create(model="m", messages=[user("Look."), calling, result], max_tokens=1)
    items = [user("Look."), {"type": "function_call", "call_id": "c", **function}, output]
    sdk(server).responses.create(model="m", input=items, max_output_tokens=1)
    returned = user([{"type": "tool_result", "tool_use_id": "c", "content": [block]}])
    anthropic_sdk(server).messages.create(model="m", messages=[user("Look."), use, returned], max_tokens=1)

    assert encoded(server) == before + 3


def test_a_users_text_is_never_a_media_marker(server):
    def prompt_of(content):
        return ok(server.http.post("/apply-template", json=chat_body(content)))["prompt"]

    shown = prompt_of(["a", picture(DATA), "b"])
    assert "a<__media__>b" in shown

    def count(content):
        return chat(server, content, max_tokens=1)["usage"]["prompt_tokens"]

    assert count([picture(DATA), "<__media__>"]) == count([picture(DATA), "x" * len("<__media__>")])
    assert count([picture(DATA), picture(DATA), "x"]) > count([picture(DATA), "x"]) + CELLS


def test_choices_and_penalties_work_with_an_image(server):
    before = encoded(server)
    reply = ask(server, data_url(noise(96, 64, 21)), n=3, repeat_penalty=1.2, dry_multiplier=0.8)
    assert len(reply["choices"]) == 3
    assert encoded(server) == before + 1


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("data:image/png;base64,not base64!", "not base64"),
        ("data:image/png;base64,é", "not base64"),
        ("", "no PNG"),
        (data_url(FILE[:900]), "cut short"),
        (data_url(as_file(Image.new("1", (8000, 7000)))), "--image-max-pixels"),
        *(
            (f"file://{name}", "No such file")
            for name in ("../secret.png", "link.png", "none.png", ".", "%00", "x" * 999)
        ),
    ],
    ids=lambda value: value[:30],
)
def test_an_image_that_cannot_be_used_is_a_400_that_says_why(server, url, words):
    error = refusal(server.http.post(CHAT, json=chat_body([picture(DATA), picture(url)])))
    assert error["code"] == "invalid_image"
    assert "image 2 of message 1" in error["message"]
    assert words in error["message"]


def test_no_url_is_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        assert "Send the image's data" in refusal(server.http.post(CHAT, json=chat_body([picture(url)])))["message"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_images_that_overflow_the_context_are_refused_before_any_is_encoded(server):
    before = encoded(server)
    for count in (25, 2000):
        error = refusal(
            server.http.post(CHAT, json=chat_body([picture(data_url(as_file(Image.new("1", (96, 64)))))] * count))
        )
        assert error["code"] == "context_length_exceeded"
    assert encoded(server) == before


def test_sound_is_refused(server):
    sound = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    assert "reads no sound" in refusal(server.http.post(CHAT, json=chat_body([sound])))["message"]


def test_a_client_cannot_send_stand_ins_as_tokens(server):
    tokens = [*server.service.engine.vision.read(FILE).tokens, 97]
    assert "out of range" in refusal(server.http.post("/completion", json={"prompt": tokens}))["message"]


def test_with_no_projector_the_refusal_says_how_to_load_one(models):
    with running(model=models / "llama.gguf", ctx_size=512) as server:
        assert not ok(server.http.get("/props"))["modalities"]["vision"]
        assert "--mmproj" in refusal(server.http.post(CHAT, json=chat_body([picture(DATA)])))["message"]


def test_a_second_question_encodes_nothing_even_after_a_restart_and_another_image_never_hits(models, tmp_path):
    with serving(models, cache_dir=tmp_path) as server:
        ask(server, DATA)
        second = ask(server, DATA, "Why is it so?")
        assert (encoded(server), cached(second) > CELLS) == (1, True)

    with serving(models, cache_dir=tmp_path) as server:
        again = ask(server, DATA, "How big is it?")
        assert (encoded(server), cached(again) > CELLS) == (0, True)
        assert "file:// URL needs" in refusal(server.http.post(CHAT, json=chat_body([picture("file://a")])))["message"]
        other = ask(server, data_url(OTHER))
        assert (encoded(server), cached(other) < CELLS) == (1, True)
        assert text_of(again) == text_of(ask(server, DATA, "How big is it?", cache_prompt=False))


def test_a_slot_file_holds_an_image(models, tmp_path):
    def act(server, action):
        return server.http.post(f"/slots/0?action={action}", json={"filename": "a.bin"})

    with serving(models, slot_save_path=tmp_path, parallel=1) as server:
        first = ask(server, DATA)
        ok(act(server, "save"))
    assert len(read_head(tmp_path / "a.bin").tokens) > CELLS

    with serving(models, slot_save_path=tmp_path, parallel=1) as server:
        ok(act(server, "restore"))
        assert (text_of(ask(server, DATA)), encoded(server)) == (text_of(first), 0)

    with serving(models, slot_save_path=tmp_path, parallel=1, spec_type="none") as server:
        ok(act(server, "restore"))
        assert (text_of(ask(server, DATA)), encoded(server)) == (text_of(first), 0)

    with serving(models, slot_save_path=tmp_path, parallel=1, cache_type_k="q8_0") as server:
        assert "holds an image" in refusal(act(server, "restore"))["message"]


def test_the_next_prompt_of_a_conversation_with_an_image_is_read_ahead(models):
    with serving(models, read_ahead=True) as server:
        asked, stats = user([picture(DATA), "What is it?"]), server.service.slots.stats
        first = ok(server.http.post(CHAT, json={"messages": [asked], **SHORT, "max_tokens": 60}))
        wait_until(lambda: stats.ahead_tokens and not server.service.slots.status()["slots"][0]["is_processing"])
        messages = [asked, {"role": "assistant", "content": text_of(first)}, user("Sure?")]

        second = ok(server.http.post(CHAT, json={"messages": messages, **SHORT}))

        assert stats.ahead_tokens_used
        assert encoded(server) == 1
        cold = ok(server.http.post(CHAT, json={"messages": messages, "cache_prompt": False, **SHORT}))
        assert text_of(second) == text_of(cold)


@pytest.mark.parametrize("bad", [b"<svg/>", FILE[:60], as_file(Image.new("RGB", (600, 2)))], ids=["svg", "cut", "thin"])
def test_a_bad_image_in_an_earlier_turn_becomes_a_note_and_the_good_one_is_read(server, bad):
    both = user([picture(data_url(bad)), picture(data_url(FILE))])
    later = [both, {"role": "assistant", "content": "Yes."}, user("And?")]

    prompt = ok(server.http.post("/apply-template", json={"messages": later}))["prompt"]

    assert "[image omitted: it cannot be read]<__media__>" in prompt
    assert refusal(server.http.post(CHAT, json={"messages": [both]}))["code"] == "invalid_image"


def test_too_many_pixels_in_all_are_refused_before_any_is_decoded(models, monkeypatch):
    pictures = [picture(data_url(noise(96, 64, seed))) for seed in range(9)]
    with serving(models, image_max_pixels=96 * 64) as server:
        with monkeypatch.context() as patch:
            patch.setattr(server.service.engine.vision, "read", None)
            assert "pixels in all" in refusal(server.http.post(CHAT, json=chat_body(pictures)))["message"]
        chat(server, pictures[:8], max_tokens=1)
        chat(server, pictures, max_tokens=1)


def test_no_more_images_are_decoded_for_a_client_that_has_left(server, monkeypatch):
    vision, left, decoded = server.service.engine.vision, threading.Event(), []
    read = vision.read
    monkeypatch.setattr(vision, "read", lambda *file: decoded.append(file) or (left.wait(60) and read(*file)))
    with unread_request(server, chat_body([picture(data_url(noise(96, 64, seed))) for seed in range(5)])):
        wait_until(lambda: decoded)
    # The server sees the connection close before it answers a later one.
    ok(server.http.get("/health"))
    ok(server.http.get("/health"))
    left.set()
    wait_until(lambda: not server.service.threads.busy)

    assert len(decoded) == 1
