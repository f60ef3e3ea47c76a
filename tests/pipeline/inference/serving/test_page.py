import base64
import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.browser import browser_page
from tiger_gan import Tiger

MARKUP = '<img src=x onerror="document.title=1"> ../bird'


@pytest.fixture
def page():
    with browser_page() as opened:
        yield opened


def test_the_page_follows_every_control_and_a_live_run_on_a_desktop_and_a_phone(page, served, trained):
    def shows(step, expected):
        expect(page.locator("#status")).to_contain_text(f"step {step}")
        for _ in range(1200):
            data = base64.b64decode(page.locator("#image").get_attribute("src").partition(",")[2])
            if np.array_equal(Image.open(io.BytesIO(data)), expected):
                return
            page.wait_for_timeout(50)
        pytest.fail("the page shows another image")

    models = {step: Tiger.load(trained / f"checkpoints/{step:08d}") for step in (0, 3, 6)}
    asked, errors = [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(served.url)
    page.get_by_label("Prompt", exact=True).press_sequentially("a red bird")
    shows(3, models[3].generate("a red bird")[0])
    page.get_by_label("Seed").fill("5")
    page.get_by_label("Truncation").fill("0.5")
    shows(3, models[3].generate("a red bird", 5, 1, 0.5)[0])
    page.get_by_label("Second prompt").fill("a train")
    page.get_by_label("Blend").fill("3")
    shows(3, models[3].interpolate([("a red bird", 5), ("a train", 5)], 10, 0.5)[3])
    page.get_by_label("Second prompt").fill("")
    page.get_by_label("Checkpoint").fill("0")
    shows(0, models[0].generate("a red bird", 5, 1, 0.5)[0])
    page.get_by_label("Follow the newest").check()
    served.go_on()
    shows(6, models[6].generate("a red bird", 5, 1, 0.5)[0])

    for width, height in ((1280, 720), (360, 640)):
        page.set_viewport_size({"width": width, "height": height})
        assert page.locator("html").evaluate("root => root.scrollWidth") == width
        for name in ("#image", "#prompt", "#save"):
            expect(page.locator(name)).to_be_in_viewport(ratio=1)
    page.get_by_label("Prompt", exact=True).fill("word " * 80)
    expect(page.locator("#notice")).to_contain_text("The prompt is cut")
    page.get_by_label("Prompt", exact=True).fill(MARKUP)
    shows(6, expected := models[6].generate(MARKUP, 5, 1, 0.5)[0])
    with page.expect_download() as saving:
        page.get_by_text("Save PNG").click()
    assert saving.value.suggested_filename == "img-src-x-onerror-document-title-1-bird_seed5.png"
    saved = Image.open(saving.value.path())
    assert np.array_equal(saved, expected) and saved.text["prompt"] == MARKUP
    page.get_by_label("Truncation").fill("9")
    expect(page.locator("#notice")).to_contain_text("Truncation: ")
    expect(page.get_by_text("Save PNG")).to_be_hidden()
    assert (page.title(), page.locator("h1").inner_text(), page.locator("img").count()) == ("<b>run", "<b>run", 1)
    assert asked and ([url for url in asked if not url.startswith((served.url, "data:"))], errors) == ([], [])
