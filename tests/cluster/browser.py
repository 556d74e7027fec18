"""The console in a real Chromium. With GAUNTLET_TEST_SCREENSHOTS=FOLDER, each page that is inspected is saved there."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from playwright.sync_api import Locator, Page, expect, sync_playwright

AXE = Path(sys.prefix) / "web/node_modules/axe-core/axe.min.js"
LOOKS: list[tuple[str, int, Literal["light", "dark"]]] = [("narrow", 375, "dark"), ("wide", 1280, "light")]
PATIENCE_MS = 90_000
NEXT_FRAME = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


class Console:
    def __init__(self, page: Page, address: str) -> None:
        self.page, self.address = page, address
        self.errors: list[str] = []
        page.on("console", lambda said: self.errors.append(said.text) if said.type == "error" else None)
        page.on("pageerror", lambda error: self.errors.append(str(error)))

    def open(self, path: str = "") -> None:
        self.page.goto(f"http://{self.address}/console{path}")
        expect(self.page.locator("h1")).to_be_visible()

    def press(self, name: str) -> None:
        self.page.locator("main").locator("button, a.button").get_by_text(name, exact=True).click()

    def field(self, label: str) -> Locator:
        return self.page.get_by_label(label, exact=True)

    def card(self, title: str) -> Locator:
        return self.page.locator("section", has=self.page.get_by_role("heading", name=title, exact=True))

    def shows(self, text: str) -> None:
        expect(self.page.locator("main")).to_contain_text(text)

    @contextmanager
    def refused(self, status: int) -> Iterator[None]:
        """Chromium logs every refused request as an error."""
        yield
        others = [error for error in self.errors if f"responded with a status of {status}" not in error]
        if others == self.errors:
            raise AssertionError(f"nothing was refused with {status}")
        self.errors = others

    def inspect(self, name: str) -> None:
        """It must fit its window and pass axe-core, wide and narrow, light and dark."""
        expect(self.page.locator(".loading")).to_have_count(0)
        self.page.evaluate(AXE.read_text())
        for look, width, scheme in LOOKS:
            self.page.set_viewport_size({"width": width, "height": 800})
            self.page.emulate_media(color_scheme=scheme)
            self.page.evaluate(NEXT_FRAME)
            if folder := os.environ.get("GAUNTLET_TEST_SCREENSHOTS"):
                self.page.screenshot(path=f"{folder}/{name}-{look}.png", full_page=True)
            found = self.page.evaluate("axe.run({resultTypes: ['violations']})")["violations"]
            faults = [(it["id"], it["nodes"][0]["html"], it["nodes"][0]["failureSummary"]) for it in found]
            if faults or self.page.evaluate("document.documentElement.scrollWidth") > width:
                raise AssertionError(f"{name}, {look}: {faults or 'it is wider than its window'}")


@contextmanager
def console_at(address: str) -> Iterator[Console]:
    """It fails at its end if the browser has logged an error."""
    if not (chromium := shutil.which("chromium")):
        raise RuntimeError("there is no chromium on the PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield (console := Console(browser.new_context().new_page(), address))
        if console.errors:
            raise AssertionError(console.errors)
