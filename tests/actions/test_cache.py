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


def test_restore_and_save_keep_modes_and_links(box):
    box.jobs("""
        save:
          steps:
            - run: mkdir d; echo 'mark ran' > d/tool; chmod +x d/tool; ln -s tool d/link
            - {uses: actions/cache/save@v4, with: {path: d, key: "k-${{ hashFiles('d/tool') }}"}}
        restore:
          needs: save
          steps:
            - {id: r, uses: actions/cache/restore@v4, with: {path: d, key: k-}}
            - run: d/link; mark $(readlink d/link)
            - run: mark ${{ steps.r.outputs.cache-matched-key == format('k-{0}', hashFiles('d/tool')) }}
            - {uses: actions/cache/restore@v4, with: {path: other, key: k-, fail-on-cache-miss: true}}
    """)
    assert box.run(status=1).jobs == {"save": "success", "restore": "failure"}
    assert box.marks == ["ran", "tool", "true"]
