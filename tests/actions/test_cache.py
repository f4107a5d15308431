from support.node import give_node, needs_toolkit, script, toolkit_action

STEPS = """
- id: c
  uses: actions/cache@v4
  with: {path: "deps\\n~/.tool", key: 'k-${{ env.KEY }}', restore-keys: k-}
- run: mark "${{ steps.c.outputs.cache-hit }}:$(cat deps/v ~/.tool/v 2>/dev/null | xargs)"
- run: mkdir -p deps ~/.tool; echo $KEY$GITHUB_RUN_ID | tee deps/v > ~/.tool/v; exit ${STATUS:-0}
"""


def restore_result(box, key, *flags, status=0):
    box.run("--env", f"KEY={key}", "--env", f"STATUS={status}", *flags, status=status)
    return box.marks[-1]


def test_exact_hits_prefixes_and_entries_that_never_change(box):
    box.steps(STEPS)
    assert restore_result(box, "a") == ":"
    assert restore_result(box, "a") == "true:a1 a1"
    assert restore_result(box, "b") == "false:a1 a1"
    assert restore_result(box, "c", status=1) == "false:b3 b3"
    assert restore_result(box, "c") == "false:b3 b3"
    assert restore_result(box, "a") == "true:a1 a1"


def test_a_branch_reads_the_default_branch_and_no_sibling(box):
    box.steps(STEPS)
    assert restore_result(box, "a", "--branch", "one") == ":"
    assert restore_result(box, "a", "--branch", "two") == ":"
    assert restore_result(box, "m") == ":"
    assert restore_result(box, "m", "--branch", "three") == "true:m3 m3"
    assert restore_result(box, "m", "--branch", "one") == "false:a1 a1"


def test_restore_and_save_keep_modes_links_and_times(box):
    box.jobs("""
        save:
          steps:
            - run: |
                mkdir -p d e/in e/out; echo 'mark ran' > d/tool; chmod 700 d d/tool; ln -s tool d/link
                touch -h -d @1790000000.123456999 d/* d
            - uses: actions/cache/save@v4
              with: {path: &paths "d\\n!d/link\\ne/*\\n!e/out", key: "k-${{ hashFiles('d/tool') }}"}
            - {uses: actions/cache/save@v4, with: {path: d, key: ''}}
        restore:
          needs: save
          steps:
            - {id: r, uses: actions/cache/restore@v4, with: {path: *paths, key: k-, lookup-only: 'no'}}
            - run: d/link; mark $(readlink d/link) $(ls e) $(stat -c %a d) $(stat -c %.9Y d d/* | uniq)
            - run: mark ${{ steps.r.outputs.cache-matched-key == format('k-{0}', hashFiles('d/tool')) }}
            - {id: miss, uses: actions/cache/restore@v4.1.0, with: {path: other, key: k-}}
            - run: mark ${{ steps.miss.outputs.cache-hit }}
            - {uses: actions/cache/restore@v4, with: {path: other, key: k-, fail-on-cache-miss: true}}
    """)
    assert box.run(status=1).jobs == {"save": "success", "restore": "failure"}
    assert box.marks == ["ran", "tool in 700 1790000000.123456999", "true", "false"]


def test_a_cache_that_names_its_job_s_folder_stays_out_of_other_folders(box):
    box.write("stoker.toml", '[runners."*"]\nsandbox = false')
    steps = """
            - {id: binary, uses: actions/cache@v4, with: {path: binary, key: binary}}
            - {id: link, uses: actions/cache@v4, with: {path: link, key: link}}
            - {id: plain, uses: actions/cache@v4, with: {path: plain, key: plain}}
            - run: |
                mkdir -p binary link plain; echo text > plain/file
                [ -e binary/file ] || printf '\\0\\1%s/src\\0' $PWD > binary/file
                [ -L link/home ] || ln -s ~/tool link/home
                grep -qa $PWD/src binary/file && [ $(readlink link/home) = ~/tool ]
                mark ${{ github.job }} $(echo '${{ toJSON(steps) }}' | grep -c cache-hit)"""
    box.jobs(f"""
        first:
          steps:{steps}
    """)
    box.run()
    box.jobs(f"""
        first:
          steps:
            - run: mark waiting; await done{steps}
    """)
    in_first_slot = box.start("run")
    box.marked("waiting")
    box.jobs(f"""
        second:
          steps:{steps}
    """)
    assert f"The cache link is not restored: its files name {box.store}/work/1," in box.run().text
    assert "is not restored" not in box.run().text
    box.mark("done")
    in_first_slot.finish()
    assert box.marks == ["first 0", "waiting", "second 1", "second 3", "done", "first 3"]


def test_a_cache_that_names_its_job_s_folder_through_a_link_stays_out_of_other_folders(box):
    box.write("stoker.toml", '[runners."*"]\nsandbox = false')
    box.store.mkdir()
    (box.top / "disk").mkdir()
    (box.store / "work").symlink_to(box.top / "disk")
    box.jobs("""
        first:
          steps:
            - run: pwd -P > venv
            - {uses: actions/cache/save@v4, with: {path: venv, key: venv}}
            - run: mark saved; await done
        second:
          steps:
            - run: await saved
            - {uses: actions/cache/restore@v4, with: {path: venv, key: venv}}
            - run: mark done $(ls); mark done
    """)
    box.run()
    assert box.marks == ["saved", "done", "done"]


@needs_toolkit
def test_files_outside_the_job_s_folder_are_restored_only_where_they_land_in_their_place(box):
    give_node(box)
    toolkit_action(box)
    box.write("stoker.toml", "[runners.bare]\ngpus = 0\nsandbox = false")
    tool = "const tool = process.env.RUNNER_TOOL_CACHE + '/tool';"
    save = script(tool + "fs.writeFileSync(tool, ''); await cache.saveCache([tool], 'k'); fs.rmSync(tool)")
    restore = script(tool + "mark(await cache.restoreCache([tool], 'k') ?? 'miss', fs.existsSync(tool))")
    box.jobs(f"""
        save:
          runs-on: bare
          steps: [{save}, {{run: mark saved; await done}}]
        sandboxed:
          steps: [{{run: await saved}}, {restore}]
        neighbour:
          needs: sandboxed
          runs-on: bare
          steps: [{restore}, {{run: mark done}}]
    """)
    box.run()
    assert box.marks[1] in ("miss false", "k true")  # the latter on a machine that can make no sandbox
    assert box.marks[2] == "k true"
