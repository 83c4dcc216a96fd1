"""Fail if a page of the rendered site scrolls sideways on a phone.

Each page is opened from its file in Chromium, with its folded code unfolded. A table or a block of code may
scroll within its own box.
"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

PHONE = {"width": 390, "height": 844}
BROWSERS = ("chromium", "chromium-browser", "google-chrome")  # with none on PATH, Playwright uses its own
REDIRECT = b'<meta http-equiv="refresh"'  # the site's root only forwards to the tour
EXCESS = """() => {
    document.querySelectorAll("details").forEach(details => details.open = true);
    const page = document.documentElement;
    return page.scrollWidth - page.clientWidth;
}"""


def wide_pages(site: Path) -> list[str]:
    "A line for each page that is wider than a phone's screen."
    paths = [path for path in sorted(site.rglob("*.html")) if REDIRECT not in path.read_bytes()]
    if not paths:
        return [f"{site} has no page"]

    installed = [shutil.which(name) for name in BROWSERS]
    executable = next(filter(None, installed), None)
    wide = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        tab = browser.new_page(viewport=PHONE, offline=True)
        for path in paths:
            tab.goto(path.resolve().as_uri())
            excess = tab.evaluate(EXCESS)
            if excess > 0:
                wide.append(f"{path.relative_to(site)}: {excess} pixels too wide")
    return wide


if __name__ == "__main__":
    wide = wide_pages(Path(sys.argv[1]))
    print(*wide, f"{len(wide)} pages scroll sideways", sep="\n")
    sys.exit(bool(wide))
