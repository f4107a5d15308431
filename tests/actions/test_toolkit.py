"""The real @actions/core, @actions/cache and @actions/artifact against Stoker's services."""

import pytest
from support.node import give_node, needs_toolkit, script, toolkit_action

pytestmark = needs_toolkit

VERSION_1 = "delete process.env.ACTIONS_CACHE_SERVICE_V2;"
# Three of the artifact client's blocks, and as many of the cache client's once they are set to a like size.
MAKE = "mkdir -p d/sub; head -c 20000000 /dev/urandom > d/big; echo é > 'd/sub/a b'; mark $(cat d/big d/sub/* | cksum)"
SUM = "mark $(cat {0}/big {0}/sub/* | cksum)"


@pytest.fixture
def box(box):
    give_node(box)
    toolkit_action(box)
    return box


def test_core(box):
    code = """
        core.setSecret('hunter22'); core.info('it is hunter22'); core.info(process.env.ACTIONS_RUNTIME_TOKEN + '!');
        core.setOutput('lines', 'a\\nb'); core.exportVariable('V', {a: 1}); core.addPath('/first');
        core.warning('careful', {file: process.cwd() + '/k.cu', startLine: 3});
        await core.summary.addHeading('Totals').write();
    """
    box.steps(f"""
        - {script(code)[:-1]}, id: s}}
        - run: mark $L $V
          env: {{L: '${{{{ steps.s.outputs.lines }}}}'}}
        - run: case $PATH in *:/first:*) mark on path;; esac
        - {script("core.setFailed('no good')")}
    """)
    text = box.run(status=1).text
    assert box.marks[0] == 'a b {"a":1}'
    assert box.marks[1] == "on path"
    assert "it is ***" in text and "***!" in text and "no good" in text
    shown = box.stoker("show").text
    assert "k.cu:3" in shown and "Totals" in shown


@pytest.mark.parametrize(("saving", "restoring"), [("", VERSION_1), (VERSION_1, "")])
def test_a_cache_saved_by_one_version_is_restored_by_the_other(box, saving, restoring):
    save = "mark(await cache.saveCache(['d'], 'k-1', {uploadChunkSize: 6e6}) > 0);"
    restore = "mark(await cache.restoreCache(['d'], 'no'), await cache.restoreCache(['d'], 'k-2', ['x', 'k-']));"
    box.jobs(f"""
        save:
          steps:
            - run: {MAKE}
            - {script(saving + save + save)}
        restore:
          needs: save
          steps:
            - {script(restoring + restore)}
            - run: {SUM.format("d")}
    """)
    box.run()
    assert box.marks[1:] == ["true", "false", " k-1", box.marks[0]]


def test_a_cache_of_absolute_paths_reaches_a_job_in_another_folder(box):
    paths = "const paths = [process.cwd() + '/a', 'b', process.env.HOME + '/c'];"
    restore = "mark(await cache.restoreCache(paths.slice(0, 1), 'k') ?? 'miss', await cache.restoreCache(paths, 'k'))"
    box.jobs(f"""
        save:
          steps:
            - run: echo portable | tee a b ~/c
            - {script(paths + "await cache.saveCache(paths, 'k')")}
            - run: mark saved; await restored
        restore:
          steps:
            - run: await saved
            - {script(paths + restore)}
            - run: mark $(cat a b ~/c | grep -cx portable); mark restored
    """)
    box.run()
    assert box.marks == ["saved", "miss k", "3", "restored"]


def test_branch_scopes_and_cache_mode(box):
    code = """
        mark(await cache.restoreCache(['f'], 'k') ?? 'miss');
        fs.writeFileSync('f', ''); await cache.saveCache(['f'], 'k-' + process.env.GITHUB_REF_NAME);
    """
    box.steps(f"- {script(code)}")
    for branch in ("one", "main", "two"):
        box.run("--branch", branch)
    box.steps(f"- {script(code)}", job="cache-mode: read")
    assert "cache-mode is 'read'" in box.run("--branch", "one").text
    assert box.marks == ["miss", "miss", "k-main", "k-one"]


def test_artifacts_pass_between_the_toolkit_and_the_built_in_actions(box):
    upload = """
        await artifact.uploadArtifact('theirs', ['d/big', 'd/sub/a b'], 'd', {compressionLevel: 0, retentionDays: 2});
        await artifact.uploadArtifact('', ['d/sub/a b'], '.', {skipArchive: true});
    """
    download = """
        for (const one of (await artifact.listArtifacts()).artifacts) {
            const got = await artifact.downloadArtifact(one.id, {path: one.name, expectedHash: one.digest});
            mark(one.name, got.digestMismatch, Date.now() - one.createdAt < 1e6);
        }
    """
    box.jobs(f"""
        up:
          steps:
            - run: {MAKE}
            - {script(upload)}
            - {{uses: actions/upload-artifact@v4, with: {{name: ours, path: d}}}}
        down:
          needs: up
          steps:
            - {script(download)}
            - {{uses: actions/download-artifact@v4, with: {{path: all}}}}
            - run: {"; ".join(SUM.format(folder) for folder in ("ours", "theirs", "all/theirs"))}
            - run: mark $(cat 'a b/a b' 'all/a b/a b')
    """)
    box.run()
    assert box.marks[1:] == ["theirs false true", "a b false true", "ours false true", *box.marks[:1] * 3, "é é"]
    assert [artifact["name"] for artifact in box.stoker("artifacts", "--json").json["artifacts"]] == [
        "theirs",
        "a b",
        "ours",
    ]


def test_a_name_is_taken_until_its_artifact_is_deleted(box):
    code = """
        fs.writeFileSync('f', '');
        const upload = () => attempt(artifact.uploadArtifact('a', ['f'], '.').then(() => 'uploaded'));
        mark(await upload()); mark(await upload());
        await artifact.deleteArtifact('a');
        mark((await artifact.listArtifacts()).artifacts.length, await upload());
    """
    box.steps(f"- {script(code, https_proxy='http://127.0.0.1:9', http_proxy='http://127.0.0.1:9')}")
    box.run()
    assert "(409) Conflict: the run already has an artifact named 'a'" in box.marks[1]
    assert box.marks[::2] == ["uploaded", "0 uploaded"]


def test_a_cache_that_names_another_job_s_folder_is_a_miss_and_can_be_saved_again(box):
    box.write("stoker.toml", '[runners."*"]\nsandbox = false')
    code = """
        mark(await cache.restoreCache(['f'], 'k') ?? 'miss');
        fs.writeFileSync('f', process.cwd());
        mark(await cache.saveCache(['f'], 'k') > 0, await cache.restoreCache(['f'], 'k'));
        mark(fs.readFileSync('f') == process.cwd());
    """
    box.jobs(f"""
        first:
          steps:
            - {script(code)}
            - run: mark saved; await done
        second:
          steps:
            - run: await saved
            - {script(code)}
            - run: mark done
    """)
    box.run()
    assert box.marks == ["miss", "true k", "true", "saved", "miss", "true k", "true", "done"]
    assert "The cache k is not restored" in box.stoker("show", 1, "--json").out
