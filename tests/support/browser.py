"""A page in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

QUIET = ["--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


def browse(page, script, folder):
    """What the body of a JavaScript function returns once the page has loaded, and then the page's DOM."""
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    probe = f"<script>document.body.dataset.seen = JSON.stringify((() => {{ {script} }})());</script>"
    path = folder / "probed.html"
    path.write_text(page + probe, encoding="utf-8")
    flags = ["--headless", "--disable-gpu", *QUIET, *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *flags, f"--user-data-dir={folder / 'profile'}", "--dump-dom", path.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    return json.loads(html.unescape(re.search(r'data-seen="([^"]*)"', dom)[1])), dom
