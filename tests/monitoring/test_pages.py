"""The dashboard and the report, in Chromium."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from ltserve.profiling.ledger import PURPOSES
from tests.adapters import chats, finish, latest_step, start_job, wait_for
from tests.harness import run, serving, wait_until

pytestmark = pytest.mark.slow

MARKUP = "</script><img src=x onerror=alert(1)><b>bold</b>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(params=[1280, 375])
def page(request):
    """A browser page that fails the test on a script error, a dialog, a request beyond loopback, or overflow."""
    chromium, errors = shutil.which("chromium") or shutil.which("chromium-browser"), []
    assert chromium, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        page.set_viewport_size({"width": request.param, "height": 800})
        page.on("pageerror", errors.append)
        page.on("dialog", lambda dialog: (errors.append(dialog), dialog.dismiss()))
        page.on(
            "request", lambda it: it.url.startswith(("http://127.0.0.1:", "file:", "data:")) or errors.append(it.url)
        )
        expect.set_options(timeout=60_000)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= request.param
    assert errors == []


@pytest.fixture(scope="module")
def server(smol_package):
    with serving(smol_package, "--api-key", "none", "--served-model-name", MARKUP) as server:
        server.http.headers["authorization"] = "Bearer none"
        yield server


def unlock(page, server):
    page.goto(server.url)
    page.fill("#key", "none")
    page.click("text=Unlock")
    expect(page.locator("#status")).to_have_text("Live")


def send(page, message):
    page.fill("#message", message)
    page.click("#send")
    expect(page.locator("#message")).to_have_value("")
    expect(page.locator("#send")).to_be_enabled()


def test_the_dashboard_says_what_is_wrong_with_a_key(page, server):
    page.goto(server.url)
    expect(page.locator("#status")).to_have_text("This server needs a key")
    page.fill("#key", "\u201cnone\u201d")
    page.click("text=Unlock")
    assert "curly quote" in page.eval_on_selector("#key", "input => input.validationMessage")
    page.fill("#key", "wrong")
    page.click("text=Unlock")
    expect(page.locator("#status")).to_have_text("That key is wrong")
    expect(page.locator(".bar")).to_have_count(0)


def test_two_models_hold_conversations_and_markup_stays_text(page, server):
    unlock(page, server)
    expect(page.locator("#served")).to_have_text(MARKUP)
    expect(page.locator("#legend")).to_contain_text("weights 257 MiB")
    right = page.input_value("#right")
    job = finish(server, start_job(server, chats(8), n_epochs=1, batch_size=2, metadata={"name": MARKUP}))
    expect(page.locator(".job").first).to_contain_text(job.fine_tuned_model)
    expect(page.locator(".job").first).to_contain_text(f"name: {MARKUP}")
    expect(page.locator(".job .legend").first).to_have_text("training loss")
    assert page.locator(".job path").first.get_attribute("d").count("L") == 4
    assert page.input_value("#right") == right
    page.select_option("#right", job.fine_tuned_model)
    expect(page.locator("#right-name")).to_have_text(job.fine_tuned_model)

    page.click("summary")
    page.fill("#system", "Be brief.")
    page.fill("#max_tokens", "24")
    questions = "Repeat this exactly: <b>bold</b> <img src=x onerror=alert(1)>", "What did I ask you?"
    for question in questions:
        send(page, question)
    for side, model in ("left", MARKUP), ("right", job.fine_tuned_model):
        messages, request = [{"role": "system", "content": "Be brief."}], {"max_tokens": 24, "temperature": 0}
        for question in questions:
            messages.append({"role": "user", "content": question})
            reply = server.openai.chat.completions.create(model=model, messages=messages, **request)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        assert page.locator(f"#{side}-turns .answer").all_text_contents() == [m["content"] for m in messages[2::2]]
        expect(page.locator(f"#{side}-turns .turn > :first-child")).to_have_text(["You", model] * 2)
    expect(page.locator("img, .job b, .turn b, .answer *")).to_have_count(0)

    page.locator(".job p").first.select_text()
    logged = server.log
    expect(page.locator("#latency .legend")).to_have_text(re.compile(r"^\D+$"))  # once the server is idle
    assert page.evaluate("getSelection().toString().trim()") == job.fine_tuned_model
    assert "GET" not in server.log[len(logged) :]


def test_a_tools_result_and_an_image_go_into_the_next_request(page, server, tmp_path):
    def reply(route):
        requests.append(route.request.post_data_json)
        parts = {"id": "c1", "function": {"name": "f", "arguments": "{"}}, {"function": {"arguments": "}"}}
        deltas = [{"tool_calls": [{"index": 0} | each]} for each in parts]
        chunks = ({"choices": [{"delta": each, "finish_reason": "tool_calls"}]} for each in deltas)
        route.fulfill(body="".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks))

    requests, tools = [], [{"type": "function", "function": {"name": "f"}}]
    page.route("**/v1/chat/completions", reply)
    unlock(page, server)
    page.click("summary")
    page.fill("#tools", "[")
    page.fill("#message", "Call it")
    page.click("#send")
    expect(page.locator("#problem")).to_contain_text("The tools are not valid JSON")
    page.fill("#tools", json.dumps(tools))
    page.set_input_files("#images", {"name": "a.png", "mimeType": "image/png", "buffer": b"png"})
    send(page, "Call it")
    page.locator("#left-turns").get_by_label("f({})").fill("42")
    page.click("#left-turns button")
    expect(page.locator("#left-turns .calls")).to_have_count(2)
    asked, called, result = requests[-1]["messages"]
    assert asked["content"][0]["image_url"] == {"url": "data:image/png;base64,cG5n"}
    assert called["tool_calls"] == [{"id": "c1", "function": {"name": "f", "arguments": "{}"}}]
    assert (result, requests[-1]["tools"]) == ({"role": "tool", "tool_call_id": "c1", "content": "42"}, tools)


def test_the_dashboard_shows_jobs_and_outages_as_they_are(page, tiny_package):
    names = "--served-model-name", "one", "--served-model-name", "two"
    with serving(tiny_package, tiny_package, *names, "--memory", "600MiB") as server:
        wait_for(server, start_job(server, b'{"messages": 1}\n{"messages": 2}\n'))
        page.goto(server.url)
        expect(page.locator(".job .bad")).to_have_css("white-space", "pre-wrap")
        expect(page.locator("#tiles")).to_contain_text(re.compile("tokens for one.*tokens for two"))
        expect(page.locator("#tiles")).not_to_contain_text("of 600 MiB")
        running = start_job(server, chats(4000), n_epochs=50, checkpoint_steps=10_000)
        wait_until(lambda: latest_step(server, running))
        newest = [start_job(server, chats(4)) for _ in range(3)][-1]
        expect(page.locator("#jobs")).to_contain_text(newest.id)
        expect(page.locator(".job").first).to_contain_text(running.id)
        page.route("**/health", lambda route: route.fulfill(status=503, json={"error": {"message": "A worker hangs"}}))
        expect(page.locator("#status")).to_have_text("Not healthy: A worker hangs")
        page.unroute("**/health")
    expect(page.locator("#status")).to_contain_text("The server cannot be reached. These figures are from")
    expect(page.locator("#tiles")).to_have_css("opacity", "0.4")


def test_an_embedding_server_shows_its_name_throughput_and_latency(page):
    with serving("sentence-transformers/all-MiniLM-L6-v2", "--served-model-name", "mini") as server:
        page.goto(server.url)
        expect(page.locator("#served")).to_have_text("mini")
        server.http.post("/v1/embeddings", json={"input": ["one two three"] * 8}).raise_for_status()
        expect(page.locator("#latency .legend")).to_have_text(re.compile(r"whole request \d"))
        expect(page.locator("#throughput .legend")).to_contain_text(re.compile(r"prompt tokens [1-9]"))
        expect(page.locator("#chat")).to_be_hidden()


def test_the_report_stands_alone_and_shows_markup_as_text(page, tiny_package, tmp_path):
    names = "--served-model-name", MARKUP, "--served-model-name", "other"
    with serving(tiny_package, tiny_package, *names) as server:
        done = run("lt-profile", server.url, "--html", tmp_path / "live.html", "--seconds", 1)
    assert done.returncode == 0, done.stderr
    page.goto((tmp_path / "live.html").as_uri())
    expect(page.locator("#bars")).to_contain_text(f"{MARKUP} rank 0, measured")
    expect(page.locator("thead")).to_contain_text(f"{MARKUP} rank 0")
    expect(page.locator("#timeline polygon")).to_have_count(len(PURPOSES))
    expect(page.locator("img, b")).to_have_count(0)

    assert run("lt-profile", tiny_package, "--html", tmp_path / "plan.html").returncode == 0
    page.goto((tmp_path / "plan.html").as_uri())
    expect(page.locator("main p").first).to_have_text("It fits")
    expect(page.locator(".bar")).to_have_count(3)
    expect(page.locator(".bar .limit")).to_have_count(1)
