"""What a user can choose: the system prompt, samplers, images, the model, and another try."""

import base64
import io
import re
import shutil

from PIL import Image
from playwright.sync_api import expect

from tests.server.editors.reference import MINILM, imported
from tests.slow.page.browser import ask
from tests.support.servers import process, running

PASTE = """async (bytes) => {
  const clipboardData = new DataTransfer();
  clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted.png", { type: "image/png" }));
  document.getElementById("prompt").dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
}"""


def png(colour):
    Image.new("RGB", (8, 8), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def sent(page, text):
    with page.expect_request("**/v1/chat/completions") as request:
        ask(page, text)
    return request.value.post_data_json


def test_the_system_prompt_and_samplers_are_sent_and_remembered(visit):
    page, server = visit()
    assert sent(page, "Hi")["temperature"] == 0
    page.get_by_role("button", name="Settings").click()
    default = server.http.get("/props").json()["default_generation_settings"]["params"]["top_k"]
    expect(page.get_by_label("Top-k")).to_have_attribute("placeholder", str(default))
    for label, value in {"System prompt": "Be brief.", "Temperature": "0.3", "Min-p": "0", "Most tokens": "1"}.items():
        page.get_by_label(label).fill(value)
    page.reload()
    body = sent(page, "Again")
    assert (body["temperature"], body["min_p"], "top_k" in body) == (0.3, 0, False)
    assert re.search("system\nBe brief.*Hi.*Again", server.service.engine.prompts[-1], re.DOTALL)
    expect(page.locator(".reply").last).to_contain_text("Cut off at the token limit")


def test_a_sampler_out_of_range_is_pointed_at_and_nothing_is_sent(visit):
    page, server = visit()
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Top-p").fill("95")
    page.keyboard.press("Escape")
    page.locator("#prompt").fill("Hi")
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_label("Top-p")).to_be_focused()
    expect(page.locator("#prompt")).to_have_value("Hi")
    assert server.service.engine.prompts == []


def test_a_retry_takes_the_place_of_the_last_reply(visit):
    replies = iter(["One.", "Two.", "Three.", "Four."])
    page, server = visit(lambda _: next(replies))
    ask(page, "First")
    ask(page, "Second")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator("[data-state=done] .answer")).to_have_text(["One.", "Three."])
    ask(page, "Third")
    assert re.findall(r"One|Two|Three|Second", server.service.engine.prompts[-1]) == ["One", "Second", "Three"]


def test_images_are_not_offered_to_a_model_that_cannot_read_them(visit):
    page, _ = visit()
    expect(page.locator("#health")).to_have_text("Live")
    expect(page.get_by_role("button", name="Add image")).to_be_hidden()
    page.evaluate(PASTE, list(png("red")))
    expect(page.locator("#attach-problem")).to_have_text("This model does not read images.")
    assert sent(page, "Hi")["messages"] == [{"role": "user", "content": "Hi"}]


def test_pasted_and_attached_images_are_sent_as_data_urls(visit):
    page, _ = visit(routes={"**/props": lambda route: route.fulfill(json={"modalities": {"vision": True}})})
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add image").click()
    files = [{"name": f"{colour}.png", "mimeType": "image/png", "buffer": png(colour)} for colour in ("red", "green")]
    chooser.value.set_files([*files, {"name": "notes.pdf", "mimeType": "application/pdf", "buffer": b"%PDF"}])
    expect(page.locator("#attach-problem")).to_contain_text("notes.pdf")
    page.get_by_role("button", name="Remove green.png").click()
    page.evaluate(PASTE, list(png("blue")))
    expect(page.locator("#attached img")).to_have_count(2)
    page.reload()
    [message] = sent(page, "What are these?")["messages"]
    urls = [f"data:image/png;base64,{base64.b64encode(png(colour)).decode()}" for colour in ("red", "blue")]
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    assert message["content"] == [*images, {"type": "text", "text": "What are these?"}]
    expect(page.locator("#turns img").first).to_have_js_property("naturalWidth", 8)


def test_behind_a_router_a_model_is_chosen_and_looking_loads_none(visit):
    states, looks = {"small": "unloaded", "large & <new>": "loaded"}, []

    def models(route):
        route.fulfill(json={"data": [{"id": name, "status": {"value": state}} for name, state in states.items()]})

    def look(route):
        looks.append(route.request.url.partition("?")[2])
        route.continue_()

    routes = {"**/props": lambda route: route.fulfill(json={"role": "router"}), "**/v1/models": models}
    page, _ = visit(routes={**routes, re.compile(r"\?model="): look})
    expect(page.get_by_label("Model", exact=True)).to_have_value("large & <new>")
    expect(page.locator("#slots li")).to_have_count(4)
    page.get_by_label("Model", exact=True).select_option("small")
    expect(page.locator("#unloaded")).to_be_visible()
    page.reload()
    expect(page.locator("#unloaded")).to_be_visible()
    assert set(looks) == {"model=large+%26+%3Cnew%3E&autoload=false"}
    assert sent(page, "Hi")["model"] == "small"
    states["small"] = "loaded"
    expect(page.locator("#slots")).to_be_visible()


def test_a_real_router_under_a_prefix_loads_only_the_chosen_model(browser, models, tmp_path):
    for name in "one", "two":
        shutil.copy(models / "llama.gguf", tmp_path / f"{name}.gguf")
    flags = ["--models-dir", str(tmp_path), "--api-prefix", "/llm", "-n", "8", "-c", "512"]
    with process(*flags) as server, browser.new_page() as page:
        root = f"{server.url}/llm"
        page.goto(root)
        page.get_by_label("Model", exact=True).select_option("two")
        ask(page, "Hi")
        expect(page.locator(".reply")).to_have_attribute("data-state", "done")
        expect(page.locator("#model")).to_have_text("512 tokens of context")
        states = {
            model["id"]: model["status"]["value"] for model in server.http.get(f"{root}/v1/models").json()["data"]
        }
        assert (states["one"], states["two"]) == ("unloaded", "loaded")


def test_a_model_that_only_embeds_says_so_and_the_message_is_kept(browser):
    with running(model=imported(MINILM)) as server, browser.new_page() as page:
        page.goto(server.url)
        expect(page.locator("#health")).to_have_text("Live")
        expect(page.locator("#unloaded")).to_contain_text("only embeds or ranks")
        page.locator("#prompt").fill("Hi")
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".reply")).to_contain_text("is an embedding model")
        expect(page.locator("#prompt")).to_have_value("Hi")


def test_greedy_shows_its_temperature_and_a_penalty_of_zero_is_marked_at_once(visit):
    page, _ = visit()
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_label("Temperature")).to_have_attribute("placeholder", "0")
    page.get_by_label("Repeat penalty").fill("0")
    expect(page.locator("#samplers input:invalid")).to_have_count(1)
