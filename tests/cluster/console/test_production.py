import json

import pytest
import tiny
from playwright.sync_api import expect
from servers import eventually

USER = "<b>ann</b> & co"


@pytest.fixture(autouse=True)
def confirming(console):
    console.page.on("dialog", lambda dialog: dialog.accept())


def test_a_name_is_made_challenged_voted_on_promoted_and_rolled_back(up, console):
    console.open("/submissions/a_v1")
    console.press("Promote")
    console.field("Name").fill("chat")
    console.press("Promote")
    console.shows("It has no challenger")
    console.field("Submission").select_option("b_v1")
    console.press("Add as challenger")
    expect(console.card("Challengers")).to_contain_text("serving")
    console.field("Challengers' share").fill("2")
    with console.refused(400):
        console.press("Save")
        expect(console.field("Challengers' share")).to_have_attribute("aria-invalid", "true")
    console.field("Challengers' share").fill("100 %")
    console.press("Save")
    eventually("it was saved", lambda: up.gauntlet("names", "chat")["challenger_share"] == 1)
    expect(console.page.locator(".tiles")).to_contain_text("100%")
    reply = up.call("InferenceService/Chat", submission_id="chat", chat_history=tiny.HELLO, user="bob")
    up.call("SignalService/ReportSignal", reply_id=reply["replyId"], signal="SIGNAL_THUMB_UP")

    console.press("Vote on it")
    console.say("Hello")
    console.page.get_by_role("button", name="Tie").click()
    console.shows("Your vote is counted")
    console.open("/names/chat")
    expect(console.card("Challengers")).to_contain_text("1 voter")
    expect(console.card("Traffic").locator("[data-title='Thumbs up']")).to_contain_text("100%")
    console.inspect("name")

    console.press("Take out")
    console.shows("It has no challenger")
    console.field("Submission").select_option("b_v1")
    console.press("Promote")
    expect(console.page.locator(".tiles dd").first).to_have_text("b_v1")
    console.press("Roll back")
    expect(console.card("History").locator("tbody tr").first).to_contain_text("rollback")
    assert up.gauntlet("names", "chat")["champion"] == "a_v1"
    console.press("Delete")
    console.shows("No names yet")
    console.inspect("names")


def test_votes_are_exported_voided_and_erased_and_a_reader_never_sees_their_text(up, console, tmp_path):
    conversation = {"memory": "A cook.", "chat_history": [{"sender": "User", "message": "My secret"}]}
    battle = up.call("RankingService/CreateBattle", conversation=conversation, user=USER)["id"]
    up.call("RankingService/CastVote", battle_id=battle, outcome="OUTCOME_RIGHT", feedback="A secret remark")
    up.gauntlet("export-votes", "--trl", tmp_path / "votes.jsonl")
    console.open("/trainings")
    with console.page.expect_download() as download:
        console.press("Export votes for TRL")
    ours, theirs = (
        [json.loads(it) for it in path.read_bytes().splitlines()]
        for path in [download.value.path(), tmp_path / "votes.jsonl"]
    )
    assert ours == theirs and "My secret" in json.dumps(ours)

    reader = up.gauntlet("keys", "create", "rita", "--role", "reader")["secret"]
    console.page.evaluate("key => localStorage.setItem('gauntlet-key', key)", reader)
    for path in ["/battles?board=human", "/submissions/a_v1"]:
        console.open(path)
        console.shows("Its text is for admins")
        expect(console.page.locator("main")).not_to_contain_text("secret")
    console.page.evaluate("key => localStorage.setItem('gauntlet-key', key)", up.environment["GAUNTLET_API_KEY"])

    console.open("/voters")
    console.field("User").fill(USER)
    console.press("Find")
    console.shows("All who match")
    row = console.card("Busiest first").locator("tbody tr")
    row.get_by_text("Void", exact=True).click()
    expect(row).to_contain_text("voided")
    console.inspect("voters")
    row.get_by_text("Erase").click()
    console.shows("Erased: 1 battle")
    row.get_by_text("Battles").click()
    console.shows(f"Judged by {USER} through ops")
    console.shows("An admin has erased its text")
    console.shows("voided")


def test_a_training_shows_why_it_failed(console):
    console.open("/trainings")
    console.field("Backbone").fill(tiny.spec("a")["model"])
    console.press("Train")
    console.shows("too few votes")
    console.inspect("training")


def test_an_endpoint_is_submitted_from_a_form_that_kept_what_was_typed(up, endpoint, console):
    console.open("/submit")
    console.field("Engine").select_option("vLLM")
    console.field("Use a formatter, not the model's chat template").check()
    console.field("Stopping words").fill("")
    console.press("Submit an endpoint")
    console.field("Model").fill("theirs")
    console.field("URL").fill("ftp://nowhere")
    with console.refused(400):
        console.press("Submit")
        expect(console.field("URL")).to_have_attribute("aria-invalid", "true")
        console.field("URL").fill(endpoint.url)
        console.field("Latency budget, s").fill("0.001")
        console.page.reload()
        console.shows("what you typed here before")
        console.inspect("submit-endpoint")
        console.press("Submit")
        console.page.wait_for_url("**/theirs_v1")
    assert up.gauntlet("watch", "theirs_v1")["spec"]["endpoint"]["url"] == endpoint.url
    up.gauntlet("teardown", "theirs_v1")

    console.open("/submit?endpoint")
    expect(console.field("URL")).to_have_value("")
    console.open("/submit")
    expect(console.field("Quantization").locator(":checked")).to_have_text("Default (none)")
    expect(console.field("Bot template")).to_be_visible()
    expect(console.field("Stopping words")).to_have_value("")
    console.press("Discard it")
    expect(console.field("Engine")).to_have_value("")
