import re

from cluster import ROOT

# Only tests and the programs themselves set these.
INNER = re.compile("TEST_.*|SELFTEST_FROM|DEPLOYMENT")


def test_the_manual_lists_every_setting():
    sources = [file for folder in ["cli", "libs", "services"] for file in (ROOT / folder).rglob("*.rs")]
    read = {name for file in sources for name in re.findall(r'"GAUNTLET_([A-Z_]+)"', file.read_text())}
    pages = [(ROOT / "docs" / page).read_text() for page in ["deploy.md", "kubernetes.md"]]
    tables = "".join(page.split("| `GAUNTLET_…` |")[1] for page in pages)
    listed = {name for row in re.findall(r"^\| (`.*?) \|", tables, re.M) for name in re.findall("[A-Z_]+", row)}
    assert listed == {name for name in read if not INNER.fullmatch(name)}
