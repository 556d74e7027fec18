import re

import pytest
from arena import FASTER, Arena
from playwright.sync_api import expect

pytestmark = pytest.mark.alone


@pytest.fixture(scope="module")
def arena(up):
    return Arena(up, is_timed=False)


def saved(result):
    return f"{result['score']:+.1%}"


def test_the_pages_of_two_rounds_agree_with_the_record(up, arena, console):
    page = console.page
    up.gauntlet("campaign", "create", arena.file)
    console.open("/campaigns/letters")
    console.shows("gauntlet campaign submit letters")
    arena.submit(arena.patch("faster", FASTER, ("0.003", "0.001")))
    arena.submit(arena.patch("broken", ("def after(", "def after((")))
    console.open("/campaigns")
    console.inspect("campaigns")
    page.get_by_role("link", name="letters").click()
    console.press("Start a round now")
    expect(console.card("Standings")).to_contain_text("letters_e1leads")
    arena.submit(arena.patch("api", ('"completion_tokens": count', '"completion_tokens": 99')))
    up.gauntlet("campaign", "round", "letters")
    results = [arena.entry(it)["race"]["results"] for it in ["letters_r1", "letters_r2"]]
    first, again = (next(it for it in race if it["entry_id"] == "letters_e1") for race in results)

    page.reload()
    leader = console.card("Standings").locator("tbody tr").first
    expect(leader.locator("[data-title=Round]")).to_contain_text("letters_r2raced again")
    expect(leader.locator("[data-title='Time saved']")).to_contain_text(saved(again))
    console.inspect("campaign")
    leader.get_by_role("link", name="letters_r2").click()
    expect(console.card("Results").locator("tr", has_text="raced again")).to_contain_text(saved(again))
    console.inspect("round")

    console.card("Results").get_by_role("link", name="letters_e1").click()
    expect(page.locator(".heading .badge")).to_have_text(["scored", "leads"])
    expect(page.locator(".tiles dd").first).to_have_text(re.compile(f"^{re.escape(saved(again))}.*letters_r2"))
    expect(console.card("Races").locator("td[data-title=Round] a")).to_have_text(["letters_r1", "letters_r2"])
    expect(console.card("Races").locator("td[data-title='Time saved']")).to_contain_text([saved(first), saved(again)])
    expect(console.card("Stages").locator("li.good")).to_have_count(12)
    console.inspect("entry")

    console.open("/entries/letters_e2")
    expect(console.field("The build's log")).to_contain_text("SyntaxError")
    console.inspect("entry-rejected")

    console.open("/entries/letters_e3")
    last = console.card("Stages").locator("li").last
    expect(page.locator(".tiles dd").first).to_contain_text("Disqualified")
    expect(last.locator("strong")).to_have_text("Scoring")
    expect(last).to_contain_text(arena.entry("letters_e3")["cause"])
    console.inspect("entry-disqualified")


def test_a_failed_campaign_invites_no_patches(up, arena, console):
    text = arena.file.read_text().replace('"letters"', '"broken"').replace("steps.py", "absent.py")
    (file := arena.file.with_name("broken.toml")).write_text(text)
    with pytest.raises(RuntimeError, match="does not build"):
        up.gauntlet("campaign", "create", file)
    console.open("/campaigns/broken")
    expect(console.page.locator(".heading .badge")).to_have_text("failed")
    expect(console.page.locator(".state code")).to_have_text("gauntlet campaign create FILE")
    console.inspect("campaign-failed")
