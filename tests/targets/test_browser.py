"""The sample page, in headless Chromium."""

import functools
import http.server
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

SAMPLE = Path(__file__).parents[2] / "samples/browser/prepare.py"


@pytest.mark.full(shard="browser")
def test_the_page_gives_pytorchs_scores(tmp_path):
    from playwright.sync_api import expect, sync_playwright

    subprocess.run([sys.executable, SAMPLE], cwd=tmp_path, check=True)
    site = tmp_path / "out/browser"
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        expect(page.get_by_role("status")).not_to_contain_text("Loading", timeout=120_000)
        expect(page.get_by_role("status")).to_contain_text("Done")
        scores, best = (
            json.loads(page.locator("ol").get_attribute("data-scores")),
            page.locator("li").first.inner_text(),
        )

        page.locator("input").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": b"no picture"})
        expect(page.get_by_role("status")).to_contain_text("That failed")
        server.shutdown()

    np.testing.assert_allclose(scores, json.loads((site / "pytorch.json").read_text()), atol=1e-4)
    assert "cat" in best
