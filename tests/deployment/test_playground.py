"""The playground, in Chromium, against a real server."""

import json
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from support.learning import learning_of, save_learnable_model, send_traffic
from support.models import save_tiny_model
from support.processes import CHAT, ask, num_accepted, serving, wait_until

KEY, CYRILLIC_KEY = "key", "ключ"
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
LEARNING = {
    "version": 0,
    "learned_from": None,
    "trainer": "waiting",
    "stored": {"requests": 3},
    "history": [],
}

expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def server(smollm):
    always_drafting = ("--num-speculative-tokens", 4, "--draft-timeout-ms", 5000)
    with serving("--api-key", KEY, "--api-key", CYRILLIC_KEY, *always_drafting) as running:
        running.http.headers["authorization"] = f"Bearer {KEY}"
        yield running


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@contextmanager
def visiting(browser, server):
    """Whatever a test does, the page calls only its server and keeps to its own policy."""
    urls, complaints = set(), []
    with browser.new_page() as page:
        page.on("request", lambda request: urls.add(request.url))
        page.on("pageerror", lambda error: complaints.append(error.message))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(server.url)
        page.get_by_label("Max tokens").fill("32")
        yield page
    assert urls <= {server.url + path for path in ("/", "/learning", "/metrics", CHAT)}
    assert [text for text in complaints if "Failed to load resource" not in text] == []


@pytest.fixture
def page(browser, server):
    with visiting(browser, server) as page:
        page.get_by_label("API key").fill(KEY)
        yield page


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


def refusal(status, message):
    return {"status": status, "json": {"error": {"message": message}}}


def stream(*events):
    body = "".join(f"data: {event}\n\n" for event in events)
    return {"content_type": "text/event-stream", "body": body}


def step(text, finish_reason=None):
    logprobs = {"content": [{"bytes": [byte]} for byte in text.encode()]}
    choice = {"logprobs": logprobs, "finish_reason": finish_reason}
    return json.dumps({"model": "made-up", "choices": [choice]})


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
    bodies = list(filter(None, bodies))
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


def test_a_wrong_key_is_explained_until_the_next_run(page):
    page.get_by_label("Max tokens").fill("2")
    unknown = "The server does not know this API key."
    for key, explanation in {
        "": "This server needs an API key. Enter it above.",
        "wrong": unknown,
        f"{KEY}\u201d": f"{unknown} It has a quote, a space or an unusual character in it.",
    }.items():
        page.get_by_label("API key").fill(key)
        compare(page)
        assert page.get_by_role("alert").text_content() == explanation
    page.get_by_label("API key").fill(KEY)
    compare(page)
    expect(page.locator("#error")).to_be_empty()
    assert all(texts(page))


def test_a_key_works_however_it_was_pasted(page):
    page.get_by_label("Max tokens").fill("1")
    for key in (f"\u201c{KEY}\u201d", f' " {KEY}" ', f"\u00a0{KEY}\u200b", CYRILLIC_KEY):
        page.get_by_label("API key").fill(key)
        compare(page)
        assert page.locator("#error").text_content() == "", key


def test_each_failure_is_explained(page):
    replies = []
    page.route(f"**{CHAT}", lambda route: route.fulfill(**replies.pop()))
    html = {"content_type": "text/html", "body": "<h1>A proxy</h1>"}
    for reply, explanation in [
        (refusal(400, "<b>Too long."), "The server refused the request. <b>Too long."),
        (refusal(403, "Name it."), "does not take requests from this page. Name it."),
        (refusal(500, "NaN."), "The server failed. NaN."),
        (refusal(503, "The queue is full."), "try again soon. The queue is full."),
        ({"status": 502, **html}, "(HTTP 502) is not Paradraft's"),
        ({"status": 401, "json": {"error": "Log in"}}, "(HTTP 401) is not Paradraft's"),
        ({"status": 200, **html}, "(HTTP 200) is not Paradraft's"),
        (stream(step("a")), "The connection was lost"),
        (stream(step("a"), "{"), "The answer arrived garbled"),
        (stream('{"error": {"message": "Gone."}}'), "The server broke off the answer. Gone."),
    ]:
        replies.append(reply)
        compare(page)
        assert explanation in page.get_by_role("alert").text_content()


def test_it_says_when_the_server_goes_and_is_gone(browser, tmp_path):
    model = save_tiny_model(tmp_path, "qwen3", max_position_embeddings=8192)
    with serving(model, "--threads", 1) as server, visiting(browser, server) as page:
        add_fields(page, lambda _: {"ignore_eos": True, "max_tokens": 8000})
        start(page)
        expect(page.locator("#plain pre")).not_to_be_empty()
        server.process.kill()
        expect(page.get_by_role("alert")).to_contain_text("The connection was lost")
        assert texts(page)[0]
        compare(page)
        expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")


@pytest.mark.parametrize(("width", "height"), [(375, 667), (667, 375), (1280, 720)])
def test_the_speeds_and_the_legend_stay_in_view(page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    long_answer = stream(*[step("A line\n")] * 200, step("x" * 300, "length"), "[DONE]")
    page.route(f"**{CHAT}", lambda route: route.fulfill(**long_answer))
    compare(page)
    for part in page.locator(".speed, #legend, #verdict, .cut, button").all():
        expect(part).to_be_in_viewport(ratio=0.99, timeout=1000)
    expect(page.get_by_text("Drafted and accepted")).to_be_in_viewport(timeout=1000)
    for pane in PANES:
        expect(page.locator(f"{pane} mark").last).to_be_in_viewport(timeout=1000)
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_it_explains_a_draft(page):
    assert page.get_by_text("A draft is a quick guess at the next few tokens").is_visible()


def test_the_buttons_keep_the_focus(page):
    asked = []
    page.route(f"**{CHAT}", lambda route: asked.append(route))  # and never answered
    with page.expect_request(f"**{CHAT}"):
        page.get_by_role("button", name="Compare").press("Enter")
    assert page.locator(":focus").all_text_contents() == ["Compare"]
    for key in ("Enter", "Shift+Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("status")).to_contain_text("Stopped.")
    assert page.locator(":focus").all_text_contents() == ["Stop"]
    assert len(asked) == 1
    asked[0].abort()


def test_it_marks_only_an_answer_that_was_cut(page):
    marks = page.get_by_text("Cut by the token limit").locator("visible=true")
    page.get_by_label("Max tokens").fill("3")
    compare(page)
    assert marks.count() == 2
    dictate(page, "Yes", "Yes")
    compare(page)
    assert marks.count() == 0


@pytest.mark.parametrize("drafter", ["none", "lookup"])
def test_it_says_when_there_is_no_drafter(browser, tiny_model, drafter):
    with (
        serving(tiny_model, "--drafter", drafter, "--threads", 1) as server,
        visiting(browser, server) as page,
    ):
        expect(page.locator("#drafter")).to_contain_text("This server has no drafter.")
        if drafter == "none":
            compare(page)
            expect(page.get_by_role("status")).to_contain_text("No draft was accepted.")


def test_it_says_while_the_drafter_is_down(browser, tiny_model, tiny_drafter):
    flags = ("--drafter", tiny_drafter, "--num-speculative-tokens", 4, "--threads", 1)
    with (
        serving(tiny_model, *flags, "--draft-timeout-ms", 1000) as server,
        visiting(browser, server) as page,
    ):
        drafter = server.worker("drafter")
        drafter.suspend()
        try:
            compare(page)
            expect(page.locator("#drafter")).to_contain_text("The drafter is down or late.")
        finally:
            drafter.resume()
        wait_until(lambda: server.answer("Hi") and server.metric("paradraft:drafter_available"))
        compare(page)
        expect(page.locator("#drafter")).to_be_empty()


def test_it_counts_the_replicas_whose_drafter_is_down(page):
    gauge = 'paradraft:speculation_off{{engine="{0}",reason="drafter_unavailable"}} {0}.0\n'
    page.route("**/metrics", lambda route: route.fulfill(body=gauge.format(0) + gauge.format(1)))
    page.reload()
    expect(page.locator("#drafter")).to_contain_text("down or late (on 1 of 2 replicas).")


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


@pytest.mark.parametrize(
    "answer",
    [
        pytest.param(lambda route: route.abort(), id="gone"),
        pytest.param(lambda route: route.fulfill(json={"learning": None}), id="null"),
        pytest.param(lambda route: None, id="silent"),
    ],
)
def test_a_stale_learning_panel_is_dropped(page, answer):
    panel = page.get_by_role("region", name="Learning")
    page.route("**/learning", lambda route: route.fulfill(json={"learning": LEARNING}))
    page.reload()
    expect(panel).to_be_visible()
    page.route("**/learning", answer)
    expect(panel).to_be_hidden(timeout=20_000)


def test_the_learning_panel_follows_the_key(page):
    def answer(route):
        is_known = route.request.headers.get("authorization") == f"Bearer {KEY}"
        route.fulfill(**{"json": {"learning": LEARNING}} if is_known else refusal(401, "Wrong."))

    panel = page.get_by_role("region", name="Learning")
    page.route("**/learning", answer)
    page.reload()
    for _ in range(2):
        page.get_by_label("API key").fill(KEY)
        expect(panel).to_be_visible()
        page.get_by_label("API key").fill("another")
        assert panel.is_hidden()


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
