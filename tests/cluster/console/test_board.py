import csv
import re
from itertools import combinations, pairwise

import pytest
import tiny
from playwright.sync_api import expect

BOXES = "all => all.map((it) => it.getBoundingClientRect().toJSON())"


@pytest.fixture(scope="module", autouse=True)
def failed(up):
    spec = tiny.spec("lost", "absent", display_name="Größer Drache", model_group="other")
    up.call("IntakeService/WatchSubmission", id=up.call("IntakeService/CreateSubmission", spec=spec)["id"])


def names(console):
    return console.card("Standings").locator("tbody a")


def test_the_search_finds_a_display_name_and_a_model(console):
    console.open()
    for text, found in [("GRÖß", "lost_v1"), ("qwen3", "b_v1"), ("tiny/absent", "lost_v1")]:
        console.field("Search").fill(text)
        # Other tests may have left entries of the same model on the shared platform.
        expect(names(console).filter(has_text=re.compile("^(a|b|lost)_v1$"))).to_have_text([found])


def test_choosing_an_order_puts_the_highest_first(console):
    head = console.page.locator("th[aria-sort]")
    for address in ["?sort=battles&ascending=1", "?ascending=1"]:
        console.open(address)
        expect(head).to_have_attribute("aria-sort", "ascending")
        with console.page.expect_request(lambda it: it.url.endswith("GetLeaderboard")) as sent:
            console.field("Sort by").select_option("Rating")
        assert sent.value.post_data_json["ascending"] is False
        expect(head).to_have_attribute("aria-sort", "descending")
        expect(head).to_have_text("Rating")
    console.press("Rating")
    expect(console.field("Sort by").locator(":checked")).to_have_text("Rating, lowest first")


def rows_of(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_an_export_has_the_same_columns_whatever_its_rows(up, console, tmp_path):
    up.gauntlet("leaderboard", "--board", "judge", "--export", tmp_path / "board.csv")
    columns = list((from_command := rows_of(tmp_path / "board.csv"))[0])
    assert {row["judge"] for row in from_command} == {tiny.REWARD}
    for board, judge, search, causes in [("judge", tiny.REWARD, "b_v1", 0), ("human", "human", "lost", 1)]:
        console.open(f"?board={board}")
        console.field("Search").fill(search)
        with console.page.expect_download() as download:
            console.press("Export CSV")
        (row,) = rows_of(download.value.path())
        assert (list(row), row["judge"], row["failure"].count("no such folder")) == (columns, judge, causes)


def overlap(a, b):
    return a["left"] < b["right"] and b["left"] < a["right"] and a["top"] < b["bottom"] and b["top"] < a["bottom"]


def test_ratings_far_apart_stay_readable(console):
    page, chart = console.page, console.card("Rating against throughput")
    # The first two and the last two are provisional, and lie far outside the intervals of the others.
    ratings = [2400, 1900, 1030, 1020, 1010, 1000, 990, 300, -200]

    def spread(route):
        board = route.fetch().json()
        rows = []
        for place, rating in enumerate(ratings):
            is_far = abs(rating - 1000) > 100
            margin, speed = (900, 10 * place) if is_far else (25, 40 + place / 10)
            figures = {"rating": rating, "lower": rating - margin, "upper": rating + margin, "provisional": is_far}
            figures |= {"comparable_throughput": speed, "rank": place + 1, "pareto_optimal": place == 2}
            live = next(row for row in board["standings"] if row["latency_profile"])
            rows.append(live | figures | {"submission_id": f"my-fine-tune-of-a-small-model_v{place}"})
        route.fulfill(json=board | {"standings": rows, "total_size": len(rows)})

    page.route("**/GetLeaderboard", spread)
    console.open("?board=judge")
    expect(chart.locator("circle")).to_have_count(len(ratings))
    console.inspect("leaderboard-far-apart")
    for width in [375, 1280]:
        console.resize(width)
        dots = [it["x"] for it in console.card("Standings").locator("circle").evaluate_all(BOXES)]
        assert min(a - b for a, b in pairwise(dots)) >= 4
        labels, points = (chart.locator(it).evaluate_all(BOXES) for it in ["text.label", "circle"])
        assert len(labels) == len(ratings)
        assert not any(overlap(a, b) for a, b in combinations(labels, 2))
        assert not any(overlap(label, point) for label in labels for point in points)
        assert all(0 <= it["left"] and it["right"] <= width for it in labels)
    page.unroute_all(behavior="ignoreErrors")
