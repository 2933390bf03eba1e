"""The page in a real browser, against the real server."""

import re
import threading

import pytest
from playwright.sync_api import expect

from tests.slow.page.browser import PHONE, SENTENCE, SLOW, ask, send
from tests.support.scripted import scripted_engine
from tests.support.servers import running, wait_until

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script></pre><b>&amp; 🦊</b>'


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
    expect(page.locator(".answer")).to_have_text(MARKUP)
    assert page.locator(".message").text_content() == MARKUP
    expect(page.locator("#model")).to_contain_text("<i>model</i>")
    assert page.locator(".message *, .answer :not(span, p), #model *").count() == 0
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
    expect(drafted.locator(".answer")).to_contain_text(SENTENCE)
    looked_up, sampled = (drafted.locator(f".answer [data-source={name}]") for name in ("lookup", "sampled"))
    assert len("".join(looked_up.all_text_contents())) > len(SENTENCE) / 2
    assert sampled.first.text_content().startswith("Certainly")
    expect(sampled.first).to_have_css("background-color", "rgba(0, 0, 0, 0)")
    expect(looked_up.first).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    expect(drafted).to_contain_text(re.compile(r"× the speed.*lookup \d+ kept of \d+", re.DOTALL))
    expect(plain.locator(".answer [data-source]")).to_have_attribute("data-source", "sampled")
    expect(plain).to_contain_text("same text")
    assert drafted.bounding_box()["y"] == plain.bounding_box()["y"]


def test_a_chat_keeps_its_turns_and_a_new_one_drafts_nothing_from_them(visit):
    page, server = visit(SENTENCE)
    ask(page, "First question")
    ask(page, "Second question")
    assert re.search(f"First question.*{SENTENCE}.*Second question", server.service.engine.prompts[-1], re.DOTALL)
    expect(page.locator(".answer [data-source=lookup]").first).to_be_visible()
    page.get_by_role("button", name="New chat").click()
    ask(page, "First question")
    expect(page.locator(".answer")).to_have_text(SENTENCE)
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
    page, server = visit("word " * 5000, engine=SLOW)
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
    expect(page.locator("#curve-note")).to_contain_text(f"{prices[-1]['rows']} at once about {cost:.1f} times")
    expect(page.locator("#curve-note")).to_contain_text("An estimate")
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
    expect(page.locator(".reply").get_by_role("alert")).to_contain_text("new chat", ignore_case=True)
    expect(page.get_by_role("button", name="Retry")).to_have_count(0)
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
    wide = f"```js\n{SENTENCE * 3}\n```\n\n|{' column |' * 20}\n|{'-|' * 20}"
    page, _ = visit(
        f"{SENTENCE} {'x' * 200}\n\n{wide}", view={"viewport": PHONE, "color_scheme": scheme}, alias="long" * 30
    )
    page.get_by_label("Also run without drafts").check()
    ask(page, f"{SENTENCE} {'y' * 200}")
    expect(page.locator("#slots li")).to_have_count(4)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    texts = page.evaluate(CONTRASTS)
    assert [text for text in texts if text["ratio"] < 4.5] == []
    assert (texts[0]["paper"] < 0.5) == (scheme == "dark")


def test_a_double_click_sends_once_and_a_later_click_stops(visit):
    page, server = visit("word " * 5000, engine=SLOW)
    page.locator("#prompt").fill("Go on")
    page.get_by_role("button", name="Send").dblclick(delay=50)
    expect(page.locator(".answer")).to_contain_text("word " * 5)
    expect(page.locator(".reply")).to_have_attribute("data-state", "running")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".reply")).to_have_attribute("data-state", "stopped")
    assert len(server.service.engine.prompts) == 1


def test_typed_text_outlasts_an_example_a_reload_and_a_new_chat(visit):
    page, _ = visit()
    page.locator("#prompt").fill("My own words")
    page.get_by_role("button", name="Extract JSON").click()
    page.get_by_role("button", name="Write a story").click()
    page.reload()
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#prompt")).to_have_value(re.compile(r"^My own words\n\nWrite a very short story[^\n]*$"))


def test_a_conversation_outlasts_a_reload_with_its_colours(visit):
    page, server = visit(f"Certainly: **{SENTENCE}**")
    page.get_by_label("Also run without drafts").check()
    ask(page, f"Repeat: {SENTENCE}")
    expect(page.locator(".answer strong")).to_have_text([SENTENCE] * 2)
    before = page.locator("#turns").inner_html()
    page.reload()
    expect(page.locator(".answer strong")).to_have_text([SENTENCE] * 2)
    assert page.locator("#turns").inner_html() == before
    ask(page, "Thanks")
    assert re.search("Repeat.*Certainly.*Thanks", server.service.engine.prompts[-1], re.DOTALL)


def test_a_wrong_key_leaves_the_right_one_in_use(visit):
    page, _ = visit(api_key="secret")
    page.locator("#key").fill("secret")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_hidden()
    page.get_by_role("button", name="API key").click()
    page.locator("#key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#key-problem")).to_contain_text("does not know this key")
    page.get_by_role("button", name="Cancel").click()
    ask(page, "Hi")
    expect(page.locator(".answer")).to_have_text("Yes.")


def test_the_page_recovers_when_the_server_no_longer_wants_a_key(visit):
    page, _ = visit(routes={"**/props": lambda route: route.fulfill(status=401)})
    expect(page.locator("#health")).to_have_text("Needs a key")
    page.unroute("**/props")
    expect(page.locator("#health")).to_have_text("Live")
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_offline_is_in_view_at_the_end_of_a_long_chat(visit):
    page, _ = visit("A line.\n\n" * 60, view={"viewport": PHONE})
    ask(page, "Go on")
    expect(page.get_by_role("button", name="Retry")).to_be_in_viewport()
    assert page.evaluate("scrollY") > PHONE["height"]
    page.route("**/*", lambda route: route.abort())
    expect(page.locator("#health")).to_have_text("Offline")
    expect(page.locator("#health")).to_be_in_viewport(ratio=1)


def test_a_reader_who_scrolls_up_is_not_pulled_down(visit):
    page, _ = visit("A line.\n\n" * 2000, engine={**SLOW, "seconds_per_pass": 0.01}, view={"viewport": PHONE})
    send(page, "Go on")
    expect(page.locator(".answer p").nth(30)).to_be_attached()
    assert page.evaluate("scrollY") > 0
    page.evaluate("scrollTo(0, 0)")
    expect(page.locator(".answer p").nth(page.locator(".answer p").count() + 10)).to_be_attached()
    assert page.evaluate("scrollY") == 0


def test_a_queued_message_says_that_it_waits(visit):
    page, server = visit("word " * 5000, engine={**SLOW, "parallel": 1})
    with server.http.stream("POST", "/completion", json={"prompt": "Go", "stream": True}):
        expect(page.locator("#slots [data-state=generating]")).to_have_count(1)
        send(page, "Hi")
        expect(page.locator("#queue")).to_have_text("1 waiting")
        expect(page.locator(".figure")).to_have_text("waiting for a slot")
    expect(page.locator(".figure")).to_have_text("writing")


def test_a_reply_with_no_drafts_claims_no_speed_up(visit):
    page, _ = visit(SENTENCE, engine={"spec_type": "none"})
    page.get_by_label("Also run without drafts").check()
    ask(page, "Hi")
    expect(page.locator(".badge")).to_have_text(["nothing was drafted", "same text"])


def test_a_second_comparison_does_not_gain_from_the_first(visit):
    page, _ = visit(f"{SENTENCE}, while seven tall ships sail slowly past a quiet harbour")
    page.get_by_label("Also run without drafts").check()
    ask(page, SENTENCE)
    kept = page.locator(".legend li", has_text="lookup")
    first = kept.text_content()
    page.get_by_role("button", name="Retry").first.click()
    expect(page.locator(".badge")).to_have_count(2)
    assert kept.text_content() == first
    ask(page, SENTENCE)
    expect(page.locator("#turns > li").last.locator(".badge")).to_have_text(["a repeat", "same text"])


@pytest.mark.parametrize(
    ("same_bits", "reason"), [(False, "rounds by the size of a pass"), (True, "should not happen")]
)
def test_replies_that_differ_say_where_and_why(visit, same_bits, reason):
    replies = iter(["The 🦊 sat down.", "The 🦊 ran off."])
    props = {"engine": {"cpu_kernels": {"same_bits": same_bits}}}
    page, _ = visit(lambda _: next(replies), routes={"**/props": lambda route: route.fulfill(json=props)})
    page.get_by_label("Also run without drafts").check()
    ask(page, "Hi")
    expect(page.locator(".verdict")).to_contain_text(re.compile(f"part at character 7.*{reason}"))
    assert page.locator(".verdict q").all_text_contents() == ["The 🦊 ", "sat down.", "ran off."]


def test_the_keyboards_focus_is_never_behind_the_message_box(visit):
    page, _ = visit(SENTENCE, view={"viewport": {"width": 1000, "height": 500}})
    for number in range(5):
        ask(page, f"Question {number}")
    page.locator(".message").first.focus()
    overlap = """document.activeElement.getBoundingClientRect().bottom
        - document.querySelector(".dock").getBoundingClientRect().top"""
    for _ in range(14):
        page.keyboard.press("Tab")
        assert page.evaluate(overlap) <= 1


def test_bold_text_stays_whole_where_a_long_paragraph_is_cut(visit):
    page, _ = visit(" ".join(["a **" + "bold words " * 20 + "end**"] * 40), engine={"ctx_size": 4096})
    ask(page, "Go")
    expect(page.locator(".answer strong")).to_have_count(40)
    expect(page.locator(".answer")).not_to_contain_text("*")
    assert page.locator(".answer p").count() > 1


def test_a_narrow_screen_shows_a_models_size_and_quant(visit):
    page, _ = visit(
        view={"viewport": {"width": 320, "height": 600}}, alias="HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M"
    )
    expect(page.locator("#model")).to_contain_text("Q4_K_M")
    assert page.locator("#model").evaluate("""(model) => {
        const range = new Range();
        range.setStart(model.firstChild, 0);
        range.setEnd(model.firstChild, model.textContent.indexOf("Q4_K_M") + 6);
        return range.getBoundingClientRect().right < model.getBoundingClientRect().right - 12;
    }""")
