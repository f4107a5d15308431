"""The pages in Chromium. With STOKER_SCREENSHOTS=FOLDER, screenshots of each are saved there."""

import itertools
import json
import os
import re
import shutil
from contextlib import nullcontext

import pytest
from playwright.sync_api import expect, sync_playwright
from support.box import PATIENCE, until
from support.crawling import settled

from stoker.results.model import JobObservation, Measurement, ParsedReport
from stoker.store.results.bisections import BisectionRecord, TryRecord
from stoker.store.service.tokens import AccessTokens

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
DESKTOP, PHONE = {"width": 1200, "height": 760}, {"width": 375, "height": 760}
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def tab(lab):
    """The one tab that all tests use, since a new one costs more than most tests. It comes with a list of problems."""
    # The headless shell is Chromium without its own windows and services, which would double the cost of these tests.
    if not (program := shutil.which("chromium-headless-shell") or shutil.which("chromium")):
        pytest.skip("chromium is not installed; see .ci/setup/debian.sh")
    problems = []

    def on_dialog(dialog):
        problems.append(dialog.message)
        dialog.dismiss()

    def on_console(message):
        if "Content Security Policy" in message.text:
            problems.append(message.text)

    def on_request(request):
        if not request.url.startswith(lab.url):
            problems.append(request.url)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--no-proxy-server", "--disable-gpu"])
        page = browser.new_page(base_url=lab.url, reduced_motion="reduce")
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", problems.append)
        page.on("dialog", on_dialog)
        page.on("console", on_console)
        page.on("request", on_request)
        yield page, problems
        browser.close()


@pytest.fixture
def page(tab):
    """Any script's error, dialog or request to another host fails the test."""
    page, problems = tab
    problems.clear()
    page.context.clear_cookies()
    page.set_viewport_size(DESKTOP)
    page.emulate_media(color_scheme="light")
    yield page
    assert problems == []


def screenshot(page, name):
    if folder := os.environ.get("STOKER_SCREENSHOTS"):
        original = page.viewport_size
        for size, scheme in itertools.product((PHONE, DESKTOP), ("dark", "light")):
            page.set_viewport_size(size)
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=f"{folder}/{name}-{size['width']}-{scheme}.png", full_page=True)
        page.set_viewport_size(original)


def secret(header):
    return header["Authorization"].split()[1]


def sign_in(page, lab, path="/", token=None):
    """Sign in without the form, which `enter_token` uses, and open a page."""
    page.request.post("/sign-in", form={"token": token or secret(lab.writer)}, max_redirects=0)
    page.goto(path)


def enter_token(page, token):
    page.get_by_label("Token").fill(token)
    with page.expect_navigation():
        page.get_by_role("button", name="Sign in").click()


def test_from_the_runs_to_the_line_that_failed(page, lab):
    page.goto("/")
    screenshot(page, "runs")
    with page.expect_navigation():
        page.get_by_label("Branch").select_option("main")
    page.get_by_label("Search").fill("üNAL")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile("search=.+branch=main"))
    page.locator("#runs tbody tr", has_text=re.compile("CI #4.*authored by Test", re.S)).locator(".name").click()
    expect(page.locator("h1")).to_have_text("Unroll the inner loop of the scan #4")
    expect(page.locator("#commit")).to_contain_text("As Ünal measured.")
    source = page.get_by_role("link", name="kernels/softmax.cu:41").get_attribute("href")
    assert source.endswith(f"/acme/kernels/blob/{lab.failed['sha']}/kernels/softmax.cu#L41")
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


def test_a_live_log_is_followed_until_the_reader_scrolls_back(page, start, lab):
    _, job = start(r"""
        echo 'FINALLY=seq -f "late %g" 40; await end' >> $GITHUB_ENV
        seq 100; echo early; await go; seq -f 'line %g' 30000; printf '\rbar %s%%' 1 2 3; await on
        printf '\rbar 100%%\n'; echo ::warning::too slow; seq -f 'more %g' 50; await last
    """)

    def line(text):
        return page.locator("#steps").get_by_text(text, exact=True)

    until(lambda: "early" in lab.http.get(f"/jobs/{job}/log").text.split(), "more lines than the window holds")
    page.goto(f"/jobs/{job}")
    expect(line("early")).to_be_in_viewport()
    lab.box.mark("go")
    expect(line("line 30000")).to_be_in_viewport(ratio=1)
    expect(line("bar 2%")).to_be_in_viewport(ratio=1)
    page.mouse.move(700, 400)
    page.mouse.wheel(0, -2000)
    expect(page.locator("#follow")).to_be_visible()
    screenshot(page, "live-log")
    lab.box.mark("on")
    expect(line("more 50")).to_be_attached()
    expect(line("more 50")).not_to_be_in_viewport()
    assert page.locator(".line", has_text="bar ").all_inner_texts() == ["30102\nbar 100%"]
    page.locator("#follow").click()
    expect(line("more 50")).to_be_in_viewport(ratio=1)
    lab.box.mark("last")
    expect(line("late 40")).to_be_in_viewport(ratio=1)
    lab.box.mark("end")
    expect(page).to_have_title(re.compile("passed"))
    page.get_by_label("Search the whole log").fill("LINE 12345")
    page.keyboard.press("Enter")
    page.locator("#hits a").click()
    expect(page.locator(".chosen")).to_contain_text("line 12345")
    expect(page.locator(".chosen")).to_be_in_viewport()
    page.get_by_role("link", name="Show from line").last.click()
    expect(line("line 13500")).to_be_attached()


def test_a_search_keeps_counting_and_an_annotation_leads_to_its_line(page, start, lab):
    run, job = start("seq -f 'hit %g' 150; echo ::error::one; await go; echo ::error::two; seq -f 'hit %g' 151 250")
    page.goto(f"/jobs/{job}?search=HIT")
    expect(page.locator("#hits h2")).to_contain_text("150 lines with “HIT” so far")
    lab.box.mark("go")
    lab.wait(run)
    expect(page.locator("#hits h2")).to_have_text(re.compile(r"^250 lines with “HIT”\s+showing 1 to 200"))
    page.get_by_role("link", name="Next").click()
    expect(page.locator("#hits a")).to_have_text([re.compile(f"hit {number}$") for number in range(201, 251)])
    page.goto(f"/runs/{run}")
    page.locator("#annotations").get_by_role("link", name="two").click()
    expect(page.locator(".chosen")).to_have_text("152Error: two")
    expect(page.locator(".chosen")).to_be_in_viewport()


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
    page.goto("/?state=success")
    page.get_by_role("link", name="Sign in", exact=True).click()
    screenshot(page, "sign-in")
    enter_token(page, secret(lab.writer))
    expect(page).to_have_url(f"{lab.url}/?state=success")
    page.get_by_role("link", name="Run a workflow").click()
    script = "echo FINALLY=await cleaned >> $GITHUB_ENV; mark $INPUTS; [ $GITHUB_RUN_ATTEMPT = 2 ] || sleep 600"
    page.get_by_label("script").fill(script)
    page.get_by_label("size").fill("8")
    page.get_by_label("fast").uncheck()
    page.get_by_label("arch").select_option("gfx942")
    screenshot(page, "dispatch")
    page.get_by_role("button", name="Run workflow").click()
    given = json.loads(until(lambda: lab.box.marks, "the job")[0])
    assert (given["size"], given["fast"], given["arch"]) == (8, False, "gfx942")
    expect(page.locator("#inputs")).to_contain_text(re.compile(r"size8.*fastfalse.*archgfx942", re.S))
    page.get_by_role("button", name="Cancel", exact=True).click()
    expect(page.locator("#cancelling")).to_contain_text("cancelled it")
    expect(page.get_by_role("button", name="Cancelling")).to_be_disabled()
    screenshot(page, "cancelling")
    lab.box.mark("cleaned")
    expect(page).to_have_title(re.compile("cancelled"))
    page.get_by_role("button", name="Re-run all").click()
    expect(page).to_have_title(re.compile("take 2.*passed"))
    expect(page.locator("#repeated-by")).to_contain_text(page.locator("header form .dim").inner_text())
    page.locator(".attempts").get_by_role("link", name="1").click()
    expect(page).to_have_title(re.compile("take 1.*attempt 1: cancelled"))
    page.locator("#jobs a").click()
    expect(page.locator(".crumbs")).to_contain_text("attempt 1: Tuning, take 1")
    expect(page.locator(".siblings .icon")).to_have_class("icon cancelled")

    (held,) = lab.pull_request({"proposal": "x"}, fork="visitor/kernels", message="Add a Winograd kernel")
    page.goto(f"/runs/{held}")
    screenshot(page, "approval")
    page.get_by_role("button", name="Approve and run").click()
    expect(page.locator("#failures")).to_contain_text("takes no job of a fork")
    page.goto("/events")
    expect(page.locator("main")).to_contain_text("pull_request")
    screenshot(page, "events")
    with page.expect_navigation():
        page.get_by_role("button", name="Sign out").click()
    page.goto(f"/runs/{held}")
    expect(page.get_by_role("link", name="Sign in to re-run")).to_be_visible()


def test_each_environment_has_a_button_and_a_stale_page_approves_nothing_more(page, start, lab):
    environments = {"stage": "<b>staging</b>", "docs": "docs", "release": "<b>staging</b>"}
    jobs = {
        name: {"runs-on": "ubuntu-latest", "environment": environment, "steps": [{"run": f"mark {name}"}]}
        for name, environment in environments.items()
    }
    jobs["release"]["needs"] = "stage"
    lab.box.workflow(json.dumps({"on": "gollum", "jobs": jobs}), "deploy.yml")
    lab.box.commit()
    (run,) = lab.send("gollum", {})
    sign_in(page, lab)
    expect(page.locator(f"#run-{run}")).to_contain_text("needs approval")
    page.goto(f"/runs/{run}")
    with page.expect_request("**/approve") as sent:
        page.get_by_role("button", name="Approve <b>staging</b>").click()
    expect(page.locator("#approval")).to_contain_text("for release")
    assert page.request.post(sent.value.url, form=sent.value.post_data_json, headers={"Origin": lab.url}).ok
    assert [job["name"] for job in lab.run(run)["jobs"] if job["awaits_approval"]] == ["docs", "release"]
    assert lab.box.marks == ["stage"]


def test_a_token_that_cannot_act_is_told_why_and_keeps_its_form(page, start, lab):
    with lab.store() as store:
        tokens = AccessTokens(store.database)
        reader, leaver = tokens.create("reader", "read"), tokens.create("leaver", "write")
        sign_in(page, lab, "/dispatch?workflow=tune.yml", reader)
        page.get_by_label("script").fill("mark $INPUTS")
        page.get_by_label("fast").uncheck()
        page.get_by_role("button", name="This token can only read").click()
        expect(page.get_by_role("alert")).to_contain_text("The token 'reader' can only read")
        screenshot(page, "refused-form")
        enter_token(page, "mistyped")
        enter_token(page, leaver)
        tokens.revoke("leaver")
    page.get_by_role("button", name="Run workflow").click()
    expect(page.get_by_role("alert")).to_contain_text("revoked")
    enter_token(page, secret(lab.writer))
    expect(page).to_have_url(re.compile(r"/dispatch\?"))
    assert lab.box.marks == []
    page.get_by_role("button", name="Run workflow").click()
    given = json.loads(until(lambda: lab.box.marks, "the job")[0])
    assert (given["script"], given["fast"]) == ("mark $INPUTS", False)


def test_every_page_fits_a_phone_and_keeps_the_project(page, lab):
    """Only the graph of a run may scroll sideways."""
    (job,) = (f"/jobs/{job['job_id']}" for job in lab.failed["jobs"] if job["conclusion"] == "failure")
    with lab.store() as store:
        bisection = BisectionRecord(project=lab.name, file="ci.yml", job="test", good="a" * 40, bad="b" * 40)
        store.bisections.create(bisection, b"")
        store.bisections.save_try(TryRecord(bisection=bisection.id, sha="a" * 40, outcome="passed"))
    paths = [
        f"{path}?project={lab.name}" for path in "/ /tests /tests/0 /benchmarks /results /events /dispatch".split()
    ]
    paths += [f"/runs/{lab.failed['id']}", job, f"{job}/summary", f"{job}/tests", f"{job}/gpus", "/results/1"]
    paths += [f"/diff?before={lab.passed['id']}&after={lab.failed['id']}", f"/bisections/{bisection.id}"]
    too_wide = """[...document.querySelectorAll("html, .card:not(#graph)")]
        .filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.id || box.tagName)"""
    projects = (
        """[...document.querySelectorAll(".top nav a")].map((a) => new URL(a.href).searchParams.get("project"))"""
    )
    page.set_viewport_size(PHONE)
    for path in paths:
        settled(lab, path)
        page.goto(path)
        assert (page.evaluate(too_wide), set(page.evaluate(projects))) == ([], {lab.name}), path
        screenshot(page, "page" + re.sub(r"\W", "-", path.partition("?")[0]))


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
    page.evaluate("localStorage.clear()")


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
    sign_in(page, lab, "/dispatch?workflow=.github/workflows/z-alpha.yml")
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
