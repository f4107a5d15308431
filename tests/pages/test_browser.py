"""The pages in Chromium. With STOKER_SCREENSHOTS=FOLDER, a screenshot of each is saved there."""

import itertools
import json
import os
import re
import shutil
from contextlib import nullcontext

import pytest
from playwright.sync_api import expect, sync_playwright
from support.box import PATIENCE, until

from stoker.results.model import JobObservation, Measurement, ParsedReport

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def chromium():
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed; see .ci/setup/pages.sh")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--no-proxy-server"])


@pytest.fixture
def page(chromium, lab):
    """Any script's error, dialog or request to another host fails the test."""
    context = chromium.new_context(base_url=lab.url, viewport={"width": 1200, "height": 760})
    page, problems = context.new_page(), []

    def on_dialog(dialog):
        problems.append(dialog.message)
        dialog.dismiss()

    def on_console(message):
        if "Content Security Policy" in message.text:
            problems.append(message.text)

    def on_request(request):
        if not request.url.startswith(lab.url):
            problems.append(request.url)

    page.set_default_timeout(PATIENCE * 1000)
    page.on("pageerror", problems.append)
    page.on("dialog", on_dialog)
    page.on("console", on_console)
    page.on("request", on_request)
    yield page
    context.close()
    assert problems == []


def screenshot(page, name):
    if folder := os.environ.get("STOKER_SCREENSHOTS"):
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=f"{folder}/{name}-{scheme}.png", full_page=True)


def sign_in(page, lab, path="/"):
    page.goto(path)
    page.get_by_role("link", name="Sign in", exact=True).click()
    screenshot(page, "sign-in")
    page.get_by_label("Token").fill(lab.writer["Authorization"].split()[1])
    page.get_by_role("button", name="Sign in").click()
    expect(page).to_have_url(lab.url + path)


def test_from_the_runs_to_the_line_that_failed(page, lab):
    page.goto("/")
    screenshot(page, "runs")
    page.get_by_label("Search").fill("unroll")
    page.keyboard.press("Enter")
    expect(page.locator("#runs tbody tr")).to_have_count(1)
    page.get_by_role("link", name="Unroll the inner").click()
    expect(page.locator(".edges path")).to_have_count(3)
    expect(page.locator(".matrix .leg.success")).to_have_count(3)
    expect(page.locator("#failures")).to_contain_text("likely cause")
    screenshot(page, "run")
    with page.expect_download() as download:
        page.get_by_role("link", name="wheel").click()
    assert download.value.suggested_filename == "wheel.zip"
    page.locator(".matrix .leg.failure").click()
    red = page.locator(".lines .fg1", has_text="FAILED")
    assert red.evaluate("(span) => getComputedStyle(span).color != getComputedStyle(span.parentNode).color")
    expect(page.get_by_text("ROCm 7.0", exact=True)).to_be_hidden()
    page.get_by_text("Environment", exact=True).click()
    expect(page.get_by_text("ROCm 7.0", exact=True)).to_be_visible()
    screenshot(page, "job")
    tabs = page.locator("#tabs")
    for tab, shown in {"Summary": "td:text('attention')", "Tests": ":text('0.31 exceeds')", "GPUs": ".curves"}.items():
        tabs.get_by_role("link", name=tab).click()
        expect(page.locator(f"#pane {shown}").first).to_be_visible()
        screenshot(page, f"job-{tab.lower()}")


def test_a_log_is_live_searchable_and_has_links_to_lines(page, start, lab):
    _, job = start("echo early; await go; seq -f 'line %g' 30000; await end; echo late")
    page.goto(f"/jobs/{job}")
    expect(page.locator(".lines").get_by_text("early", exact=True)).to_be_visible()
    lab.box.mark("go")
    expect(page.get_by_text("line 30000", exact=True)).to_be_in_viewport()
    lab.box.mark("end")
    expect(page.get_by_text("late", exact=True)).to_be_in_viewport()
    expect(page).to_have_title(re.compile("passed"))
    page.get_by_label("Search the whole log").fill("LINE 12345")
    page.keyboard.press("Enter")
    page.locator("#hits a").click()
    expect(page.locator(".chosen")).to_contain_text("line 12345")
    expect(page.locator(".chosen")).to_be_in_viewport()
    page.get_by_role("link", name="Show from line").last.click()
    expect(page.get_by_text("line 13500", exact=True)).to_be_attached()


def test_text_from_workflows_and_logs_stays_text(page, lab):
    script = f"""
        echo '{MARKUP}'; echo '::group::{MARKUP}'; echo '::error title={MARKUP},file={MARKUP}::{MARKUP}'
        printf '%s\\n\\n[go](javascript:alert(3)) ![](http://127.0.0.1:1/x.png)' '{MARKUP}' >> $GITHUB_STEP_SUMMARY
        echo '<testsuite><testcase name="&lt;img src=x>"><failure>&lt;img></failure></testcase></testsuite>' > j.xml
        exit 1
    """
    job = {"name": MARKUP, "runs-on": "ubuntu-latest", "steps": [{"name": MARKUP, "run": script}]}
    job["strategy"] = {"matrix": {"a": [MARKUP]}}
    lab.box.workflow(json.dumps({"name": MARKUP, "on": "repository_dispatch", "jobs": {"a": job}}), "markup.yml")
    lab.box.commit()
    run = lab.wait(*lab.send("repository_dispatch", {"action": MARKUP, "sender": {"login": MARKUP}}))
    here = f"/jobs/{run['jobs'][0]['job_id']}"
    for path in ("/", "/events", f"/runs/{run['id']}", here, f"{here}/summary", f"{here}/tests", f"{here}?search=<img"):
        page.goto(path)
        expect(page.locator("main")).to_contain_text("<img src=x")
        expect(page.locator("main :is(img, script, [href^='javascript'])")).to_have_count(0)


def test_dispatch_cancel_rerun_and_approve(page, start, lab):
    sign_in(page, lab)
    page.get_by_role("link", name="Run a workflow").click()
    page.get_by_label("script").fill("mark $INPUTS; [ $GITHUB_RUN_ATTEMPT = 2 ] || sleep 600")
    page.get_by_label("size").fill("8")
    page.get_by_label("fast").uncheck()
    page.get_by_label("arch").select_option("gfx942")
    screenshot(page, "dispatch")
    page.get_by_role("button", name="Run workflow").click()
    given = json.loads(until(lambda: lab.box.marks, "the job")[0])
    assert (given["size"], given["fast"], given["arch"]) == (8, False, "gfx942")
    page.get_by_role("button", name="Cancel", exact=True).click()
    expect(page).to_have_title(re.compile("cancelled"))
    page.get_by_role("button", name="Re-run all").click()
    expect(page).to_have_title(re.compile("passed"))

    (held,) = lab.pull_request({"proposal": "x"}, fork="visitor/kernels", message="Add a Winograd kernel")
    page.goto(f"/runs/{held}")
    screenshot(page, "approval")
    page.get_by_role("button", name="Approve and run").click()
    expect(page.locator("#failures")).to_contain_text("takes no job of a fork")
    page.goto("/events")
    expect(page.locator("main")).to_contain_text("pull_request")
    screenshot(page, "events")
    page.get_by_role("button", name="Sign out").click()
    page.goto(f"/runs/{held}")
    expect(page.get_by_role("link", name="Sign in to re-run")).to_be_visible()


def test_the_fleet_shows_holders_and_releases_a_gpu(page, lab):
    lab.box.clear_marks()
    lab.box.steps("- run: mark holds; await go", job="name: soak\nruns-on: gfx90a", head="on: fork", name="soak.yml")
    lab.box.commit()
    lab.stoker("quarantine", "add", "renderD131", "--reason", "its fan rattles")
    (run,) = lab.send("fork", {})
    lab.box.marked("holds")
    sign_in(page, lab, "/fleet")
    expect(page.locator(".gpu.leased")).to_contain_text("soak")
    expect(page.locator(".gpu.quarantined")).to_contain_text("fan rattles")
    screenshot(page, "fleet")
    page.get_by_role("button", name="Release").click()
    expect(page.locator(".gpu.free")).to_have_count(3)
    page.locator(".gpu.leased").get_by_role("button", name="Quarantine").click()
    expect(page.locator(".gpu.quarantined .tag")).to_have_text(["leased", "quarantined"])
    page.get_by_role("button", name="Release").click()
    page.get_by_placeholder("Reason").fill("new driver")
    page.get_by_role("button", name="Drain").click()
    expect(page.locator(".tag.state")).to_have_text("draining")
    (waiting,) = lab.send("fork", {})
    expect(page.locator(".queue li")).to_contain_text("it is drained (new driver)", timeout=30_000)
    lab.box.mark("go")
    lab.wait(run)
    page.get_by_role("button", name="Resume").click()
    assert lab.wait(waiting)["conclusion"] == "success"


def test_the_heat_map_and_the_benchmarks_name_what_was_planted(page):
    page.goto("/tests")
    expect(page.locator(".heat th", has_text="rig-4").locator(".tag")).to_be_visible()
    expect(page.locator(".heat th", has_text="test_scan")).to_contain_text("flaky")
    screenshot(page, "tests")
    page.locator(".heat tr", has_text="test_gemm").get_by_title("rig-4").press("Enter")
    expect(page.locator("#history tbody tr").first).to_contain_text(re.compile("wrong sum.*rig-4", re.S))
    screenshot(page, "test")
    page.goto("/benchmarks")
    expect(page.locator("figure", has_text="gemm 4096").locator(".rule")).to_have_count(1)
    expect(page.locator("figure", has_text="softmax 8192").locator(".rule")).to_have_count(0)
    screenshot(page, "benchmarks")
    page.locator("figure", has_text="softmax 8192").locator(".dot").last.click()
    expect(page.locator("tr:target")).to_contain_text("softmax 8192")


def test_the_theme_follows_the_system_until_it_is_chosen(page):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    page.goto("/")
    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    page.get_by_label("Light or dark").click()
    page.reload()
    assert background() == light


@pytest.fixture(scope="module")
def choices(lab):
    """More workflows to dispatch. On the branch `wide`, Alpha has other inputs."""

    def workflow(name, inputs):
        head = f"name: {name}\non: {{workflow_dispatch: {{inputs: {inputs}}}}}"
        step = f"- run: mark {name} $GITHUB_REF_NAME $INPUTS\n  env: {{INPUTS: '${{{{ toJSON(inputs) }}}}'}}"
        lab.box.steps(step, head=head, name=f"z-{name.lower()}.yml")

    workflow("Alpha", "{flags: {default: --quick}, gone: {default: old}}")
    workflow("Beta", "{}")
    workflow(
        "Gamma",
        "{suite: {type: choice, options: ['', slow], default: slow}, stage: {type: environment, default: live}, "
        "size: {type: number, default: 4}}",
    )
    lab.box.commit()
    lab.box.git("checkout", "-qb", "wide")
    workflow("Alpha", "{flags: {default: --quick}, width: {required: true}}")
    lab.box.commit()
    lab.box.git("checkout", "-q", "main")
    lab.send("public", {})  # Any event makes the service fetch.
    yield
    lab.box.git("rm", "-q", ".github/workflows/z-*")
    lab.box.commit()
    lab.send("public", {})


@pytest.fixture
def form(page, lab, choices):
    """The page, signed in and at Alpha's form."""
    lab.box.clear_marks()
    sign_in(page, lab)
    page.goto("/dispatch?workflow=.github/workflows/z-alpha.yml")
    yield page
    lab.settle()


def dispatched(lab):
    """Return the name of the workflow that ran, its branch and its inputs."""
    name, branch, inputs = until(lambda: lab.box.marks, "the job")[0].split(" ", 2)
    return name, branch, json.loads(inputs)


def test_after_back_the_workflow_that_is_shown_starts(form, lab):
    chooser = form.locator("select[name=workflow]")
    with form.expect_navigation():
        chooser.select_option(label="Beta (z-beta.yml)")
    expect(form.get_by_label("flags")).to_have_count(0)
    form.go_back()
    expect(form.get_by_label("flags")).to_be_visible()
    shown = chooser.locator("option:checked").inner_text()
    form.get_by_role("button", name="Run workflow").click()
    assert dispatched(lab)[0] == shown.split()[0] == "Alpha"


def test_a_cleared_text_input_is_empty(form, lab):
    form.get_by_label("flags").clear()
    form.get_by_role("button", name="Run workflow").click()
    assert dispatched(lab) == ("Alpha", "main", {"flags": "", "gone": "old"})


def test_a_blank_field_is_empty_unless_it_shows_the_default_that_it_takes(form, lab):
    form.goto("/dispatch?workflow=z-gamma.yml")
    form.get_by_label("suite").select_option("")
    form.get_by_label("stage").clear()
    form.get_by_label("size").clear()
    shown = form.get_by_label("size").get_attribute("placeholder")
    form.get_by_role("button", name="Run workflow").click()
    assert (dispatched(lab)[2], shown) == ({"suite": "", "stage": "", "size": 4}, "4")


@pytest.mark.parametrize("key", ["Tab", "Enter"])
def test_a_branch_with_other_inputs_gets_its_own_form(form, lab, key):
    form.get_by_label("flags").fill("--slow")
    form.get_by_label("Branch or tag").fill("wide")
    with form.expect_navigation() if key == "Enter" else nullcontext():
        form.keyboard.press(key)
    form.get_by_label("width").fill("64")
    expect(form.get_by_label("gone")).to_have_count(0)
    screenshot(form, f"dispatch-branch-{key}")
    form.get_by_role("button", name="Run workflow").click()
    assert dispatched(lab) == ("Alpha", "wide", {"flags": "--slow", "width": "64"})


def test_a_mistyped_branch_is_named_and_loses_nothing(form, lab):
    form.get_by_label("flags").fill("--slow")
    form.get_by_label("Branch or tag").fill("wdie")
    form.keyboard.press("Tab")
    expect(form.get_by_role("alert")).to_contain_text("wdie")
    screenshot(form, "dispatch-mistyped")
    form.get_by_label("Branch or tag").fill("main")
    form.keyboard.press("Tab")
    expect(form.get_by_role("alert")).to_have_count(0)
    form.get_by_role("button", name="Run workflow").click()
    assert dispatched(lab) == ("Alpha", "main", {"flags": "--slow", "gone": "old"})


def click_twice(page, name):
    """The second click comes after the server has acted on the first, and before the browser has left the page."""
    button = page.get_by_role("button", name=name)
    send = "(el) => fetch(el.form.action, {method: 'POST', body: new URLSearchParams(new FormData(el.form, el))})"
    with page.expect_navigation():
        button.evaluate(f"(el) => {{ ({send})(el).then(() => el.click()); }}")


def test_a_double_click_acts_once_but_back_and_run_starts_another(form, lab):
    before = len(lab.settle())
    click_twice(form, "Run workflow")
    assert len(lab.settle()) == before + 1
    form.go_back()
    with form.expect_navigation():
        form.get_by_role("button", name="Run workflow").click()
    assert len(lab.settle()) == before + 2
    click_twice(form, "Re-run all")
    expect(form).to_have_url(re.compile(r"/runs/\d+$"))
    assert lab.settle()[-1]["attempt"] == 2


def test_the_second_click_does_not_press_what_the_next_page_has_in_that_place(page, start, lab):
    run, _ = start("[ $GITHUB_RUN_ATTEMPT = 1 ] || await go")
    lab.wait(run)
    sign_in(page, lab, f"/runs/{run}")
    with page.expect_navigation():
        page.get_by_role("button", name="Re-run all").click()
    page.evaluate("addEventListener('submit', (event) => { event.preventDefault(); window.sent = true; })")
    page.get_by_role("button", name="Force cancel").hover()
    for click_count, is_sent in ((2, False), (1, True)):
        page.mouse.down(click_count=click_count)
        page.mouse.up(click_count=click_count)
        assert page.evaluate("Boolean(window.sent)") == is_sent


def test_a_double_click_on_release_shows_the_fleet(page, lab):
    lab.stoker("quarantine", "add", "renderD129", "--reason", "a trial")
    sign_in(page, lab, "/fleet")
    click_twice(page, "Release")
    expect(page).to_have_url(f"{lab.url}/fleet")
    expect(page.locator(".gpu.free")).to_have_count(4)


@pytest.mark.parametrize(
    ("path", "all_clear", "finding"),
    [("/tests", "No machine stands out", "test_sum"), ("/benchmarks", "No benchmark has changed", "regression")],
)
def test_a_result_is_marked_out_of_date_until_the_new_one_replaces_it(page, lab, path, all_clear, finding):
    project = f"acme{path}"

    def add(commits, milliseconds, failures):
        with lab.store() as store, store.database.transaction():
            for commit, repeat in itertools.product(commits, range(3)):
                observation = JobObservation(
                    project=project, source=f"{commit}-{repeat}", time=1e9 + commit * 3600 + repeat
                )
                observation.commit, observation.branch, observation.job, observation.machine = (
                    f"{commit:040x}",
                    "main",
                    "nightly",
                    f"rig-{repeat}",
                )
                observation.conclusion = "failure" if failures else "success"
                report = ParsedReport(
                    digest="1", tests=["test_sum"], seconds=[0.1], failures=failures, holds_tests=True
                )
                report.measurements = [Measurement("sum", milliseconds + (commit + repeat) % 3 / 100, "ms", "lower")]
                store.results.add(observation, [report])

    add(range(20), 5, {})
    page.goto(f"{path}?project={project}")
    expect(page.locator("main")).to_contain_text(all_clear)
    expect(page.locator("#outdated")).to_have_count(0)
    page.goto("/")
    add(range(20, 30), 9, {0: "wrong sum"})
    assert 'id="outdated"' in page.goto(f"{path}?project={project}").text()
    screenshot(page, f"outdated-{path[1:]}")
    expect(page.locator(".remarks")).to_contain_text(finding)
    expect(page.locator("#outdated")).to_have_count(0)


def test_usage_leads_from_projects_to_jobs_and_fits_a_phone(page):
    page.goto("/")
    page.get_by_role("link", name="Usage").click()
    page.get_by_role("link", name="ci.yml").click()
    expect(page.locator("#usage tbody tr", has_text="test (7.0, attention)")).to_contain_text("%")
    expect(page.locator("#totals")).to_contain_text("GPU hours held")
    screenshot(page, "usage")
    page.set_viewport_size({"width": 375, "height": 760})
    assert page.evaluate("[document.documentElement, usage].every(box => box.scrollWidth <= box.clientWidth)")
    screenshot(page, "usage-phone")
