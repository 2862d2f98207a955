"""The playground, in Chromium, against a real server."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.learning import learning_of, save_learnable_model, send_traffic
from support.processes import CHAT, ask, num_accepted, serving, wait_until

KEY = "key"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PANES = ("#plain", "#speculating")

expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def server(smollm):
    always_drafting = ("--num-speculative-tokens", 4, "--draft-timeout-ms", 5000)
    with serving("--no-ray", "--api-key", KEY, *always_drafting) as running:
        running.http.headers["authorization"] = f"Bearer {KEY}"
        yield running


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser, server):
    """Whatever a test does, the page calls only its server and keeps to its own policy."""
    urls, complaints = set(), []
    with browser.new_page() as page:
        page.on("request", lambda request: urls.add(request.url))
        page.on("pageerror", lambda error: complaints.append(error.message))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(server.url)
        page.get_by_label("API key").fill(KEY)
        page.get_by_label("Max tokens").fill("32")
        yield page
    assert urls <= {f"{server.url}/", f"{server.url}/learning", server.url + CHAT}
    assert [text for text in complaints if "responded with a status of" not in text] == []


def start(page):
    page.get_by_role("button", name="Compare").click()


def compare(page):
    start(page)
    expect(page.get_by_role("button", name="Compare")).to_be_enabled()


def texts(page):
    return [page.locator(f"{pane} pre").text_content() for pane in PANES]


def add_fields(page, fields_for):
    """The server still answers, but it is asked for more than the form can say."""

    def forward(route):
        body = route.request.post_data_json
        route.continue_(post_data=json.dumps(body | fields_for(body)))

    page.route(f"**{CHAT}", forward)


def dictate(page, plain, speculating):
    def choose(body):
        text = speculating if body["speculation"] else plain
        return {"structured_outputs": {"choice": [text]}, "max_tokens": 200}

    add_fields(page, choose)


def test_it_colours_exactly_the_accepted_tokens(page, server):
    compare(page)
    body = {"messages": ask(page.get_by_label("Prompt").input_value()), "max_tokens": 32}
    reply = server.post(CHAT, **body, temperature=0, return_metrics=True)
    assert texts(page) == [reply["choices"][0]["message"]["content"]] * 2

    chunks = server.chunks(CHAT, **body, logprobs=True)
    drafts = [chunk["choices"][0]["logprobs"]["content"][:-1] for chunk in chunks]
    assert sum(map(len, drafts)) == num_accepted(reply) > 0
    marks = page.locator("#speculating pre mark")
    expected = ["".join(one["token"] for one in draft) for draft in drafts if draft]
    assert marks.all_text_contents() == expected
    expect(marks.first).to_have_css("background-color", "rgb(201, 242, 222)")
    assert page.locator("#plain pre mark").count() == 0

    counts = [page.locator(f"{pane} .counts").text_content() for pane in PANES]
    assert counts == ["32 tokens in 32 steps", f"32 tokens in {len(chunks)} steps"]
    plain, fast = (float(page.locator(f"{pane} .speed").text_content()) for pane in PANES)
    speed_up = float(page.locator("#speed-up").text_content().removesuffix("\u00d7 as fast"))
    assert (fast - 0.05) / (plain + 0.05) - 0.005 <= speed_up  # all three are rounded
    assert speed_up <= (fast + 0.05) / (plain - 0.05) + 0.005
    expect(page.get_by_role("status")).to_contain_text("The texts are the same.")


def test_sampled_runs_share_a_seed_but_no_cache(page):
    bodies = []
    page.on("request", lambda request: bodies.append(request.post_data_json))
    page.get_by_label("Temperature").fill("1.5")
    page.get_by_label("Max tokens").fill("12")
    answers = set()
    for seed in ("7", "8"):
        page.get_by_label("Seed").fill(seed)
        compare(page)
        plain, speculating = texts(page)
        assert plain == speculating
        answers.add(plain)
    assert len(answers) == 2
    assert [body["speculation"] for body in bodies] == [False, True] * 2
    assert len({body["cache_salt"] for body in bodies}) == 4


def test_markup_and_split_characters_are_shown_as_written(page):
    text = "<img src=x onerror=alert(1)> &amp; 🦜語 " * 2
    dictate(page, text, text)
    compare(page)
    assert texts(page) == [text, text]  # and so without the end-of-sequence token
    assert "<" in "".join(page.locator("pre mark").all_text_contents())
    assert page.locator("img").count() == 0


def test_it_says_when_the_texts_differ(page):
    dictate(page, "Yes", "No")
    compare(page)
    expect(page.get_by_role("status")).to_contain_text("The texts differ.")


def test_one_token_has_no_speed(page):
    page.get_by_label("Max tokens").fill("1")
    compare(page)
    expect(page.get_by_role("status")).to_contain_text("Too short to time")


def test_a_refusal_is_shown_until_the_next_run(page):
    page.get_by_label("API key").fill("wrong")
    page.get_by_label("Max tokens").fill("2")
    compare(page)
    expect(page.get_by_role("alert")).to_have_text("The API key is missing or wrong.")
    page.get_by_label("API key").fill(KEY)
    compare(page)
    expect(page.locator("#error")).to_be_empty()
    assert all(texts(page))


def test_stop_cancels_the_request(page, server):
    before = server.metric("vllm:generation_tokens_total")
    add_fields(page, lambda _: {"ignore_eos": True, "max_tokens": 4000})
    start(page)
    expect(page.locator("#plain pre")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("status")).to_contain_text("Stopped.")
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
    assert server.metric("vllm:generation_tokens_total") - before < 4000
    assert texts(page)[1] == ""
    expect(page.locator("#error")).to_be_empty()


def test_the_policy_blocks_any_other_script(page):
    with page.context.browser.new_page() as other:
        other.goto(page.url)
        script = """() => {
            document.head.append(Object.assign(document.createElement("script"), {text: "ran = 1"}))
            return "ran" in window
        }"""
        assert other.evaluate(script) is False


def test_it_shows_what_a_server_has_learned_and_only_then(page, browser, tmp_path):
    compare(page)
    expect(page.get_by_role("region", name="Learning")).to_be_hidden()

    flags = ("--learn", tmp_path / "learned", "--num-speculative-tokens", 4, "--threads", 1)
    with (
        serving(save_learnable_model(tmp_path / "model"), *flags) as learner,
        browser.new_page() as page,
    ):
        page.goto(learner.url)
        panel = page.get_by_role("region", name="Learning")
        expect(panel).to_contain_text("has learned from no request")
        send_traffic(learner, range(100))
        expect(panel.get_by_role("heading")).to_have_text("Learned version 1")
        send_traffic(learner, range(100, 200), learn=False)
        expect(panel).to_contain_text(
            f"From {learning_of(learner)['learned_from']['requests']} req"
        )
        expect(panel.locator("line.change")).to_have_count(1)
        expect(panel.locator("circle")).to_have_count(len(learning_of(learner)["history"]))
