import csv
import re

import pytest
import tiny
from arena import FASTER, Arena
from browser import console_at
from cluster import SERVICES, TINY, Cluster
from endpoint import serving
from playwright.sync_api import expect
from stored import platform

SCRIPT = "<script>x()</script>"
IMAGE = '=1+1"><img src=x onerror=x()>'
SETTINGS = {
    "GAUNTLET_JUDGE": tiny.REWARD,
    "GAUNTLET_BATTLES": "4",
    "GAUNTLET_SAFETY_MODEL": str(TINY / "bert"),
    "GAUNTLET_UNSAFE_LABELS": "LABEL_1",
    "GAUNTLET_SAFETY_MARGIN": "0.2",
    "GAUNTLET_TRACE_URL": "https://traces.invalid/{trace_id}",
}


@pytest.fixture
def up(tmp_path):
    with platform(tmp_path, **SETTINGS) as cluster:
        yield cluster


@pytest.fixture
def console(up):
    with console_at(up.addresses["gateway"]) as console:
        yield console


def say(console, message):
    console.field("Your message").fill(message)
    console.field("Your message").press("Enter")


def await_status(console, status):
    expect(console.page.locator(".heading .badge")).to_have_text(status)


def submit(console):
    console.open()
    console.shows("No models yet")
    console.inspect("empty")
    console.press("Submit a model")
    values = {
        "Max input tokens": "200",
        "Max output tokens": "4",
        "Best of": "3",
        "Latency budget, s": "0,02",
        "Name": "a",
    }
    for label, value in (values | {"Reward model": tiny.REWARD, "Model": str(TINY / "llama-3")}).items():
        console.field(label).fill(value)
    console.field("Use a formatter, not the model's chat template").check()
    console.field("User template").fill(r"[{user_name}] {message}\n")
    preview = console.field("The model's input")
    expect(preview).to_contain_text("[User] What is for breakfast?\nBot:")
    console.inspect("submit")

    with console.refused(400):
        console.field("Top p").fill("7")
        console.press("Submit")
        expect(console.field("Top p")).to_be_focused()
        expect(console.field("Top p")).to_have_accessible_description("Must be above 0 and at most 1, not 7")
        console.inspect("submit-error")
    console.field("Top p").fill("")
    with console.refused(400):
        console.field("Model").fill(str(TINY / "absent"))
        console.field("Model").press("Enter")
        expect(console.field("Model")).to_have_accessible_description(re.compile("There is no such folder"))
    console.field("Model").fill(str(TINY / "llama-3"))
    console.field("Name").focus()
    shown = preview.text_content()
    console.press("Submit")
    await_status(console, "deployed")
    return shown


def test_a_newcomer_submits_chats_votes_and_sees_the_leaderboard_move(up, console):
    page, previewed = console.page, submit(console)
    turns = [("User", "Good morning!"), ("Bot", "Morning. You are up early."), ("User", "What is for breakfast?")]
    history = [{"sender": sender, "message": message} for sender, message in turns]
    persona = "The bot is a cook on a small ship."
    read = up.call("InferenceService/Chat", submission_id="a_v1", memory=persona, chat_history=history)
    assert previewed == read["modelInput"]
    expect(console.card("Stages").locator("li.good")).to_have_count(7)
    trace = up.gauntlet("show", "a_v1")["trace_id"]
    expect(page.get_by_role("link", name=trace)).to_have_attribute("href", f"https://traces.invalid/{trace}")

    console.press("Try it out")
    console.field("Persona").fill("A lighthouse keeper.")
    console.field("Best of").fill("2")
    say(console, "Hello")
    rewards = console.card("Candidates").locator("td.number")
    expect(rewards).to_have_count(2)
    assert float(rewards.first.inner_text()) >= float(rewards.last.inner_text())
    console.field("Text of turn 1, the user's").fill("Good evening")
    console.press("Reply again")
    expect(console.field("The model's input")).to_contain_text(re.compile("keeper.*Good evening\nBot:$", re.S))
    console.inspect("try-out")
    console.press("Resubmit with these settings")
    expect(page.locator("h1")).to_have_text("a_v2")
    expect(console.card("Stages").locator("li.good")).to_have_count(7)
    assert up.gauntlet("show", "a_v2")["spec"]["generation_params"]["best_of"] == 2

    board = page.context.new_page()
    board.goto(f"http://{console.address}/console?board=human")
    expect(board.locator("td[data-title=Rating]")).to_have_text(["–", "–"])
    console.open("/arena")
    say(console, "Hello")
    expect(console.field("The battle")).to_be_focused()
    page.keyboard.type("It is 1 word shorter.")
    assert "a_v" not in page.content()
    console.inspect("arena")
    console.field("Why? (optional)").press("Tab")
    page.keyboard.press("2")
    winner = page.locator("article.won a").inner_text()
    console.inspect("arena-revealed")
    expect(board.locator("tbody tr").first).to_contain_text(re.compile(f"{winner}.*100% won"))
    board.close()
    say(console, "And then?")
    page.get_by_role("button", name="Tie").click()
    console.shows("Your vote is counted")

    console.open()
    console.inspect("leaderboard")
    console.press("Rating")
    expect(page.locator("tbody tr").last).to_contain_text(winner)
    console.field("Search").fill("A_V2")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.reload()
    expect(page.locator("tbody a")).to_have_text(["a_v2"])

    console.open("/stress?report=a_v1")
    console.shows("Peak requests a second")
    console.inspect("stress")
    console.field("Compare with").select_option("a_v2")
    console.shows("than a_v2, beyond noise")
    console.inspect("stress-compared")

    console.open(f"/submissions/{winner}")
    expect(console.card("Feedback")).to_contain_text(re.compile("won against.*It is 1 word shorter."))
    expect(console.card("Rating history").locator("circle")).not_to_have_count(0)
    console.inspect("submission")
    page.on("dialog", lambda dialog: dialog.accept())
    for action, status in [("Deactivate", "inactive"), ("Tear down", "torn down"), ("Redeploy", "deployed")]:
        console.press(action)
        await_status(console, status)
    console.press("Resubmit")
    console.field("Temperature").fill("0")
    console.press("Resubmit")
    expect(page.locator("h1")).to_have_text("a_v3")
    assert up.gauntlet("show", "a_v3")["spec"]["generation_params"]["temperature"] == 0


def test_what_users_and_models_write_stays_text(tmp_path):
    with (
        serving() as echo,
        platform(tmp_path, GAUNTLET_ENDPOINT_HOSTS=echo.host, **SETTINGS) as up,
        console_at(up.addresses["gateway"]) as console,
    ):
        page = console.page
        for name in "ab":
            spec = {"name": name, "model": "echo", "display_name": IMAGE, "developer": SCRIPT}
            spec |= {"endpoint": {"url": echo.url}, "latency_budget_seconds": 0.001}
            up.gauntlet("watch", up.call("IntakeService/CreateSubmission", spec=spec)["id"])
        console.open("/submissions/a_v1/try")
        say(console, SCRIPT)
        expect(console.card("Candidates").locator("td.prose")).to_contain_text([SCRIPT])
        console.open("/arena")
        say(console, SCRIPT)
        expect(page.locator("article p")).to_have_text([SCRIPT, SCRIPT])
        console.field("Why? (optional)").fill(IMAGE)
        page.get_by_role("button", name="A is better").click()
        console.shows("your choice")
        console.open("/submissions/a_v1")
        expect(console.card("Feedback").locator("blockquote")).to_have_text(IMAGE)
        console.open()
        console.shows(f"{IMAGE} · {SCRIPT}")

        with page.expect_download() as download:
            console.press("Export CSV")
        with download.value.path().open(encoding="utf-8-sig") as file:
            assert [row["display_name"] for row in csv.DictReader(file)] == [f"'{IMAGE}"] * 2

        assert console.errors == []
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>bold</b>'")
        console.errors.clear()


def test_a_key_signs_in_with_its_role(up, console):
    up.environment["GAUNTLET_API_KEY"] = up.gauntlet("keys", "create", "ops", "--role", "admin")["secret"]
    reader = up.gauntlet("keys", "create", "guest", "--role", "reader")["secret"]
    up.call("IntakeService/CreateSubmission", spec=tiny.spec("lost", "absent"))
    with console.refused(401):
        console.open("/submissions/lost_v1")
        console.field("API key").fill("a guess")
        console.press("Sign in")
        console.shows("this platform has no such API key")
        console.inspect("sign-in")
    console.field("API key").fill(reader)
    console.press("Sign in")
    console.shows("It failed at validate")
    expect(console.page.locator("main button")).to_have_count(0)
    console.inspect("submission-failed")
    console.open("/arena")
    console.shows("This page takes the role voter")
    with console.refused(404):
        console.open("/submissions/nobody_v1")
        console.shows('there is no submission "nobody_v1"')
        console.inspect("not-found")
    with console.refused(401):
        console.page.get_by_role("button", name="Sign out").click()
        console.shows("This platform needs a key")


def test_a_saved_report_opens_and_another_file_is_refused(up, console, tmp_path):
    console.open("/stress")
    console.shows("No reports yet")
    tiny.deploy(up, "a")
    load = ["--model", "a_v1", "--concurrency", "1,2", "--input-tokens", "16", "--output-tokens", "4"]
    up.gauntlet("stress", f"grpc://{console.address}", *load, "--out", (report := tmp_path / "main.json"))
    console.field("Or open a file").set_input_files(TINY / "bert/config.json")
    expect(console.field("Or open a file")).to_have_accessible_description(re.compile("It is not what"))
    console.field("Or open a file").set_input_files(report)
    expect(console.card("Levels").locator("tbody tr")).to_have_count(2)
    report.write_text(report.read_text().replace('"interrupted": false', '"interrupted": true'))
    console.field("Or open a file").set_input_files([])
    console.field("Or open a file").set_input_files(report)
    console.shows("The run was interrupted")
    console.page.reload()
    console.field("Compare with").select_option("main.json")
    console.shows("main.json (2) is no worse than main.json")
    console.press("Forget opened files")
    expect(console.field("Report").locator("option")).to_have_text(["a_v1"])


def test_a_campaign_shows_its_rounds_and_an_entrys_twelve_stages(tmp_path):
    with (
        Cluster(tmp_path, services=[*SERVICES, "builder"]) as cluster,
        console_at(cluster.addresses["gateway"]) as console,
    ):
        arena = Arena(cluster)
        arena.open()
        arena.submit(arena.patch("faster", FASTER))
        arena.submit(arena.patch("broken", ("def after(", "def after((")))
        console.open("/campaigns")
        console.inspect("campaigns")
        console.page.get_by_role("link", name="letters").click()
        console.press("Start a round now")
        expect(console.card("Standings")).to_contain_text("letters_e1leads")
        console.inspect("campaign")
        console.page.get_by_role("link", name="letters_r1").click()
        expect(console.card("Results")).to_contain_text(re.compile(r"\+\d+\.\d%"))
        console.inspect("round")
        console.card("Results").get_by_role("link").click()
        expect(console.card("Stages").locator("li.good")).to_have_count(12)
        console.inspect("entry")
        console.open("/entries/letters_e2")
        expect(console.field("The build's log")).to_contain_text("SyntaxError")
        console.inspect("entry-rejected")
