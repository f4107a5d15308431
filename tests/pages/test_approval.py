"""Approving a job's environment on its run's page."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.box import PATIENCE
from support.server import Server

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture
def page():
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed; see .ci/setup/pages.sh")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program, args=["--no-proxy-server"]).new_page()
        page.set_default_timeout(PATIENCE * 1000)
        yield page


def test_each_environment_has_a_button_and_a_stale_page_approves_nothing_more(box, page):
    box.jobs("""
        stage:
          environment: <b>staging</b>
          steps: [run: mark stage]
        docs:
          environment: docs
          steps: [run: mark docs]
        release:
          needs: stage
          environment: <b>staging</b>
          steps: [run: mark release]
    """)
    box.commit()
    with Server(box) as server:
        (run,) = server.push()
        page.goto(f"{server.url}/sign-in")
        page.get_by_label("Token").fill(server.token()["Authorization"].split()[1])
        page.get_by_role("button", name="Sign in").click()
        expect(page.locator(f"#run-{run}")).to_contain_text("needs approval")
        page.goto(f"{server.url}/runs/{run}")
        with page.expect_request("**/approve") as sent:
            page.get_by_role("button", name="Approve <b>staging</b>").click()
        expect(page.locator("#approval")).to_contain_text("for release")
        again = page.request.post(sent.value.url, form=sent.value.post_data_json, headers={"Origin": server.url})
        assert again.ok
        assert [job["name"] for job in server.run(run)["jobs"] if job["awaits_approval"]] == ["docs", "release"]
    assert box.marks == ["stage"]
