"""The page in a real browser, against the real server."""

import re
import threading
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.slow.page.browser import chromium
from tests.support.scripted import scripted_engine
from tests.support.servers import running, wait_until

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script></pre><b>&amp; 🦊</b>'
SENTENCE = "the quick brown fox jumps over the lazy dog and runs far away"
PHONE = {"width": 360, "height": 700}

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, smollm):
    """Opens the page of a server whose model gives `reply`. The page may raise no error, nor ask another host."""
    problems = []
    with ExitStack() as stack:

        def visit(reply="Yes.", *, engine=None, view=None, **settings):
            script = reply if callable(reply) else lambda _: reply
            server = stack.enter_context(
                running(scripted_engine(smollm, script, **{"spec_policy": "fixed", **(engine or {})}), **settings)
            )
            page = stack.enter_context(browser.new_context(**view or {})).new_page()
            page.on("pageerror", problems.append)
            page.on("request", lambda request: request.url.startswith(server.url) or problems.append(request.url))
            page.on("console", lambda line: "Failed to load resource" in line.text or problems.append(line.text))
            page.goto(server.url)
            return page, server

        yield visit
    assert problems == []


def send(page, text):
    page.get_by_role("textbox", name="Message").fill(text)
    page.get_by_role("button", name="Send").click()


def ask(page, text):
    turns = page.locator("#turns > li").count()
    send(page, text)
    expect(page.locator("#turns > li")).to_have_count(turns + 1)
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def tab_to(page, name):
    label = "(document.activeElement.labels?.[0] ?? document.activeElement).textContent"
    for _ in range(20):
        page.keyboard.press("Tab")
        if page.evaluate(label) == name:
            return
    pytest.fail(f"Tab never reaches {name}")


def test_markup_from_the_model_the_user_and_the_server_stays_text(visit):
    page, _ = visit(MARKUP, alias="<i>model</i>")
    ask(page, MARKUP)
    assert page.locator(".answer").text_content() == page.locator(".message").text_content() == MARKUP
    expect(page.locator("#model")).to_contain_text("<i>model</i>")
    assert page.locator(".message *, .answer :not(span), #model *").count() == 0
    assert page.title() == "Forerun"


def test_the_browser_itself_refuses_to_parse_markup(browser, smollm):
    with running(scripted_engine(smollm, str)) as server, browser.new_page() as page:
        page.goto(server.url)
        attempt = "try { document.body.innerHTML = '<b>x</b>' } catch (error) { error.message }"
        assert "TrustedHTML" in page.evaluate(attempt)


def test_tokens_are_coloured_by_source_beside_a_run_without_drafts(visit):
    page, _ = visit(f"Certainly: {SENTENCE}")
    page.get_by_label("Also run without drafts").check()
    ask(page, f"Repeat: {SENTENCE}")
    drafted, plain = page.locator(".reply").all()
    looked_up, sampled = (drafted.locator(f".answer [data-source={name}]") for name in ("lookup", "sampled"))
    assert len("".join(looked_up.all_text_contents())) > len(SENTENCE) / 2
    assert sampled.first.text_content().startswith("Certainly")
    expect(sampled.first).to_have_css("background-color", "rgba(0, 0, 0, 0)")
    expect(looked_up.first).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    expect(drafted).to_contain_text(re.compile(r"× the speed.*lookup \d+ kept of \d+", re.DOTALL))
    expect(plain.locator(".answer span")).to_have_attribute("data-source", "sampled")
    expect(plain).to_contain_text("same text")
    assert drafted.bounding_box()["y"] == plain.bounding_box()["y"]


def test_a_chat_keeps_its_turns_and_a_new_one_drafts_nothing_from_them(visit):
    page, server = visit(SENTENCE)
    ask(page, "First question")
    ask(page, "Second question")
    assert re.search(f"First question.*{SENTENCE}.*Second question", server.service.engine.prompts[-1], re.DOTALL)
    assert page.locator(".answer [data-source=lookup]").count() > 0
    page.get_by_role("button", name="New chat").click()
    ask(page, "First question")
    assert "Second question" not in server.service.engine.prompts[-1]
    assert page.locator(".answer [data-source=lookup]").count() == 0


def test_the_keyboard_alone_runs_the_example(visit):
    page, server = visit()
    expect(page.locator("#health")).to_have_text("Live")
    tab_to(page, "Also run without drafts")
    page.keyboard.press("Space")
    tab_to(page, "Edit a function")
    expect(page.locator(":focus")).to_have_css("outline-style", "solid")
    page.keyboard.press("Enter")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("Thanks")
    page.keyboard.press("Enter")
    expect(page.locator(".reply[data-state=done]")).to_have_count(2)
    assert re.search(r"def summarise.*nothing else.\nThanks", server.service.engine.prompts[-1], re.DOTALL)
    expect(page.locator("#announcer")).to_have_text("Reply: Yes.")
    expect(page.locator("#prompt")).to_be_focused()


def test_slots_are_live_and_escape_frees_one(visit):
    page, server = visit("word " * 5000, engine={"seconds_per_pass": 0.05, "spec_type": "none"})
    expect(page.locator("#slots li")).to_have_count(4)
    expect(page.locator("#curve-note")).to_contain_text("Nothing is timed")
    send(page, "Go on")
    expect(page.locator("#slots [data-state=generating]")).to_have_count(1)
    expect(page.locator("#stores")).to_contain_text(re.compile(r"Context[1-9][\d,]* of 8,192 tokens.*Process\d"))
    page.locator("#prompt").press("Escape")
    expect(page.locator(".reply")).to_have_attribute("data-state", "stopped")
    wait_until(lambda: server.http.get("/status").json()["queue"]["running"] == 0, timeout=30)
    expect(page.locator("#slots [data-state=generating]")).to_have_count(0)


def test_the_price_curve_is_the_servers(visit):
    page, server = visit(engine={"spec_policy": "priced", "seconds_per_pass": 0.004, "seconds_per_row": 0.001})
    prices = server.http.get("/status").json()["prices"]
    cost = prices[-1]["seconds"] / prices[0]["seconds"]
    expect(page.locator("#curve-note")).to_contain_text(f"{prices[-1]['rows']} at once take {cost:.1f} times")
    assert len(page.locator("#curve .price").get_attribute("points").split()) == len(prices)


def test_a_key_is_asked_for_checked_and_kept_for_the_tab(visit):
    page, _ = visit(api_key="secret")
    expect(page.locator("#key")).to_be_focused()
    expect(page.locator("#health")).to_have_text("Needs a key")
    for typed, problem in ("wrong", "does not know this key"), ("sécret🦊", "only plain ASCII"):
        page.locator("#key").fill(typed)
        page.keyboard.press("Enter")
        expect(page.locator("#key-problem")).to_contain_text(problem)
    page.locator("#key").fill(" secret ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_hidden()
    page.reload()
    ask(page, "Hi")
    expect(page.locator(".answer")).to_have_text("Yes.")
    assert "secret" not in page.url + page.content()


def test_a_refused_message_is_explained_and_given_back(visit):
    page, _ = visit(engine={"ctx_size": 256})
    ask(page, "word " * 300)
    expect(page.locator(".reply").get_by_role("alert")).to_contain_text("maximum context length is 256")
    expect(page.locator("#prompt")).to_have_value("word " * 300)


def test_the_page_follows_a_server_from_loading_to_gone(browser, smollm):
    loaded = threading.Event()
    with browser.new_page() as page:
        with running(lambda: loaded.wait(60) and scripted_engine(smollm, str), wait=False) as server:
            page.goto(server.url)
            expect(page.locator("#health")).to_have_text("Not ready")
            loaded.set()
            expect(page.locator("#health")).to_have_text("Live")
        expect(page.locator("#health")).to_have_text("Offline")
        ask(page, "Hi")
        expect(page.locator(".reply").get_by_role("alert")).to_have_text("The server cannot be reached.")


# The WCAG contrast of each element that has text of its own, against the backgrounds behind it.
CONTRASTS = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b;
  };
  const behind = (e) => (e ? [...behind(e.parentElement), getComputedStyle(e).backgroundColor] : []);
  const hasText = (e) => [...e.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim());
  return [...document.body.querySelectorAll("*")].filter((e) => hasText(e) && e.checkVisibility()).map((e) => {
    const [ink, paper] = [luminance([getComputedStyle(e).color]), luminance(behind(e))];
    return { text: e.textContent, paper, ratio: (Math.max(ink, paper) + 0.05) / (Math.min(ink, paper) + 0.05) };
  });
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_phone_shows_it_all_legibly_with_no_sideways_scroll(visit, scheme):
    page, _ = visit(f"{SENTENCE} {'x' * 200}", view={"viewport": PHONE, "color_scheme": scheme}, alias="long" * 30)
    page.get_by_label("Also run without drafts").check()
    ask(page, f"{SENTENCE} {'y' * 200}")
    expect(page.locator("#slots li")).to_have_count(4)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    texts = page.evaluate(CONTRASTS)
    assert [text for text in texts if text["ratio"] < 4.5] == []
    assert (texts[0]["paper"] < 0.5) == (scheme == "dark")
