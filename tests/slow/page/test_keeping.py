"""The page loses no conversation."""

import time

from playwright.sync_api import expect

from tests.slow.page.browser import SLOW, ask, send
from tests.slow.page.test_choices import png

SEEING = {"**/props": lambda route: route.fulfill(json={"modalities": {"vision": True}})}


def attach(page, name, data):
    expect(page.get_by_role("button", name="Add image")).to_be_visible()
    page.locator("#files").set_input_files([{"name": name, "mimeType": "image/png", "buffer": data}])


def test_a_large_photo_outlasts_a_reload_before_and_after_it_is_sent(visit):
    page, _ = visit(routes=SEEING)
    ask(page, "First")
    attach(page, "empty.png", b"")
    expect(page.locator("#attach-problem")).to_contain_text("empty.png")
    attach(page, "photo.png", png("red") + bytes(6 << 20))
    expect(page.locator("#attached img")).to_have_count(1)
    page.get_by_role("button", name="Chats").click()
    expect(page.locator("#chats li")).to_have_count(1)
    page.reload()
    expect(page.locator("#attached img")).to_have_count(1)
    expect(page.locator(".message")).to_have_count(1)
    ask(page, "Second")
    page.reload()
    expect(page.locator(".message")).to_have_text(["First", "Second"])
    expect(page.locator("#turns img")).to_have_js_property("naturalWidth", 8)


def test_an_image_that_a_closed_tab_never_sent_is_deleted_after_a_day(visit):
    page, _ = visit(routes=SEEING)
    kept = "async (tab) => (await (await import('./static/archive.js')).loadImages(tab)).length"
    attach(page, "photo.png", png("red"))
    expect(page.locator("#attached img")).to_have_count(1)
    tab = page.evaluate("JSON.parse(sessionStorage['forerun-tab'])")
    assert page.evaluate(kept, tab) == 1

    for hours, images in ((23, 1), (25, 0)):
        page.evaluate("sessionStorage.clear()")
        page.clock.set_fixed_time(time.time() + 3600 * hours)
        page.reload()
        ask(page, "Hi")
        assert page.evaluate(kept, tab) == images


def test_an_image_that_the_model_cannot_read_is_given_back_with_advice_for_the_page(visit):
    page, _ = visit(routes=SEEING)
    attach(page, "photo.png", png("red"))
    expect(page.locator("#attached img")).to_have_count(1)
    ask(page, "What is this?")
    expect(page.locator(".reply").get_by_role("alert")).to_contain_text("choose a model that reads images")
    expect(page.locator("#attached img")).to_have_count(1)


def test_a_retry_that_fails_leaves_the_reply(visit):
    page, _ = visit("Good.")
    ask(page, "Hi")
    page.route("**/v1/chat/completions", lambda route: route.abort())
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".verdict")).to_have_text("The earlier reply stays. The server cannot be reached.")
    page.reload()
    expect(page.locator(".answer")).to_have_text(["Good."])


def test_an_earlier_chat_opens_with_its_own_settings_until_it_is_deleted(visit):
    page, _ = visit()
    page.get_by_label("Greedy").uncheck()
    ask(page, "First")
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".message")).to_have_count(0)
    page.get_by_label("Greedy").check()
    ask(page, "Second")
    page.get_by_role("button", name="Chats").click()
    expect(page.locator("#chats .title")).to_have_text(["Second", "First"])
    page.get_by_role("button", name="First", exact=True).click()
    expect(page.locator(".message")).to_have_text(["First"])
    expect(page.get_by_label("Greedy")).not_to_be_checked()

    page.on("dialog", lambda question: question.accept())
    page.get_by_role("button", name="Chats").click()
    page.get_by_role("button", name="Delete First").click()
    expect(page.locator("#chats .title")).to_have_text(["Second"])
    expect(page.locator(".message")).to_have_count(0)


def test_two_tabs_keep_their_own_settings_and_both_versions_of_a_chat(visit):
    page, server = visit()
    ask(page, "Shared")
    other = page.context.new_page()
    other.goto(server.url)
    other.get_by_role("button", name="Chats").click()
    other.get_by_role("button", name="Shared", exact=True).click()
    expect(other.locator(".message")).to_have_count(1)
    other.get_by_label("Greedy").uncheck()
    ask(other, "Theirs")
    ask(page, "Ours")

    for tab, text in ((page, "Ours"), (other, "Theirs")):
        tab.reload()
        expect(tab.locator(".message")).to_have_text(["Shared", text])
    expect(page.get_by_label("Greedy")).to_be_checked()


def test_a_reload_during_a_reply_says_that_it_was_interrupted(visit):
    page, _ = visit("word " * 5000, engine=SLOW)
    send(page, "Go on")
    expect(page.locator(".answer")).to_contain_text("word " * 40)
    page.reload()
    expect(page.locator(".reply").get_by_role("alert")).to_contain_text("Interrupted")
    expect(page.locator(".answer")).to_contain_text("word " * 5)


def test_a_reply_can_be_seen_as_it_was_written(visit):
    written = r"2*3*4 __init__ C:\Users\_me \(x^2\)"
    page, _ = visit(written)
    ask(page, "Hi")
    page.get_by_role("button", name="Plain text").click()
    expect(page.locator(".plain")).to_have_text(written)
    expect(page.locator(".answer")).to_be_hidden()
