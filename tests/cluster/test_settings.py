import re

from cluster import ROOT

# Only tests and the programs themselves set these.
INNER = re.compile("TEST_.*|SELFTEST_FROM")


def test_the_manual_lists_every_setting():
    sources = [file for folder in ["cli", "libs", "services"] for file in (ROOT / folder).rglob("*.rs")]
    read = {name for file in sources for name in re.findall(r'"GAUNTLET_([A-Z_]+)"', file.read_text())}
    table = (ROOT / "docs/deploy.md").read_text().split("| `GAUNTLET_…` |")[1]
    listed = {name for row in re.findall(r"^\| (`.*?) \|", table, re.M) for name in re.findall("[A-Z_]+", row)}
    assert listed == {name for name in read if not INNER.fullmatch(name)}
