UP, DOWN = "uses: actions/upload-artifact@v4", "uses: actions/download-artifact@v4"
LIST = "run: mark $(find . -type f | sort)"


def test_round_trip_between_jobs(box):
    box.jobs(f"""
        up:
          strategy: {{matrix: {{n: [1, 2]}}}}
          steps:
            - run: mkdir -p out/sub; cd out; touch sub/f$N .hidden skip.tmp; head -c 3000000 /dev/urandom > big$N
              env: {{N: '${{{{ matrix.n }}}}'}}
            - run: mark $(cat out/big* | cksum)
            - {UP}
              with: {{name: 'part-${{{{ matrix.n }}}}', path: "out\\n!**/*.tmp"}}
        down:
          needs: up
          steps:
            - {{{DOWN}, with: {{name: part-1, path: one}}}}
            - {{{DOWN}, with: {{path: each}}}}
            - {{{DOWN}, with: {{pattern: 'part-*', merge-multiple: true, path: all}}}}
            - {LIST}
            - run: mark $(cksum < all/big1); mark $(cksum < all/big2)
    """)
    box.run()
    assert box.marks[2].split() == [
        *("./all/big1", "./all/big2", "./all/sub/f1", "./all/sub/f2"),
        *("./each/part-1/big1", "./each/part-1/sub/f1", "./each/part-2/big2", "./each/part-2/sub/f2"),
        *("./one/big1", "./one/sub/f1"),
    ]
    assert set(box.marks[:2]) == set(box.marks[3:])


def test_names_are_relative_to_the_common_ancestor(box):
    cases = {"a/b/x": "x", "a/b": "x", "a/*/x": "b/x c/x", "a/b/x\\na/c/x": "b/x c/x", "**/x": "a/b/x a/c/x"}
    uploads = (f'- {{{UP}, with: {{name: n{index}, path: "{path}"}}}}\n' for index, path in enumerate(cases))
    box.steps("- run: mkdir -p a/b a/c; touch a/b/x a/c/x\n" + "".join(uploads))
    box.run()
    box.stoker("artifacts", "--to", box.top / "got")
    for index, files in enumerate(cases.values()):
        folder = box.top / f"got/n{index}"
        assert sorted(str(path.relative_to(folder)) for path in folder.rglob("x")) == files.split()
    assert "already holds files" in box.stoker("artifacts", "--to", box.top / "got", status=2).text


def test_invalid_inputs_are_rejected(box):
    causes = {
        f"{UP}, with: {{name: first, path: f}}": "already has an artifact named 'first'",
        f"{UP}, with: {{name: a/b, path: f}}": "holds a slash",
        f"{UP}, with: {{path: absent, if-no-files-found: error}}": "No files were found",
        f"{UP}, with: {{path: ../f}}": "GitHub allows no '.' or '..'",
        f"{DOWN}, with: {{name: frist}}": "did you mean 'first'",
        f"{DOWN}, with: {{artifact-ids: first}}": "is not an artifact's id",
        f"{DOWN}, with: {{pattern: '{{1..99999}}'}}": "over 10,000 alternatives",
    }
    steps = "".join(f"- {{{step}, continue-on-error: true}}\n" for step in causes)
    box.steps(f"- run: touch f\n- {{{UP}, with: {{name: first, path: f}}}}\n{steps}")
    errors = [line for line in box.run().err.splitlines() if "Error:" in line]
    assert all(cause in error for cause, error in zip(causes.values(), errors, strict=True))


def test_what_differs_between_versions(box):
    box.remote(
        "actions/download-artifact", {"action.yml": "runs: {using: composite, steps: [{shell: sh, run: mark real}]}"}
    )
    box.git("tag", "v8", folder=box.top / "remotes/actions/download-artifact")
    box.steps("""
        - run: mkdir d; echo raw > d/f; touch d/.hidden g; python3 -m zipfile -c z.zip g
        - {uses: actions/upload-artifact@v3.1.3, with: {name: old, path: d}}
        - {uses: actions/upload-artifact@v3, with: {name: old, path: g}}
        - {uses: actions/upload-artifact@v4.3.6, with: {name: early, path: d}}
        - {uses: actions/upload-artifact@v6, with: {name: zipped, path: d, archive: false}}
        - {uses: actions/upload-artifact@v7, id: raw, with: {name: unused, path: d/f, archive: false}}
        - {uses: actions/upload-artifact@v7, with: {path: z.zip, archive: false}}
        - run: |
            echo '${{ steps.raw.outputs.artifact-digest }}  d/f' | sha256sum --check
            url=${{ steps.raw.outputs.artifact-url }}; mark ${url#*/actions/}
            rm -r ./*
        - {uses: actions/download-artifact@v1, with: {name: old}}
        - {uses: actions/download-artifact@v4, with: {path: v4, pattern: 'e@(arly|ver)'}}
        - uses: actions/download-artifact@v5
          with: {path: id, artifact-ids: '${{ steps.raw.outputs.artifact-id }}, 99'}
        - {uses: actions/download-artifact@v8, with: {path: v8, pattern: 'z*'}}
        - {uses: actions/download-artifact@v8, with: {path: kept, pattern: '{z*,f}', skip-decompress: true}}
        - run: mark $(find * -type f | LC_ALL=C sort); mark $(cat kept/f/f)
        - {uses: actions/download-artifact@v8, with: {run-id: 123456789, github-token: given}}
    """)
    text = box.run().text
    assert box.marks[1].split() == [
        *("id/f", "kept/f/f", "kept/z.zip/z.zip", "kept/zipped/zipped.zip", "old/.hidden", "old/f", "old/g"),
        *("v4/early/.hidden", "v4/early/f", "v8/z.zip/g", "v8/zipped/f"),
    ]
    assert [box.marks[0], *box.marks[2:]] == ["runs/1/artifacts/5", "raw", "real"]
    for words in (
        "has no input 'archive'",
        "no artifact with the id 99",
        "so the real actions/download-artifact@v8 runs",
    ):
        assert words in text


def test_a_download_checks_the_digest(box):
    box.write("stoker.toml", '[runners."*"]\nsandbox = false')
    box.steps(f"""
        - run: echo sound > f
        - {{uses: actions/upload-artifact@v7, with: {{path: f, archive: false}}}}
        - run: sed -i s/sound/SOUND/ {box.store}/artifacts/*/*.zip
        - {{uses: actions/download-artifact@v7}}
        - run: mark $(cat f)
        - {{uses: actions/download-artifact@v8}}
    """)
    text = box.run(status=1).text
    assert "Warning: The artifact 'f' has changed" in text and "set 'digest-mismatch: warn'" in text
    assert box.marks == ["SOUND"]


def test_overwrite_and_nothing_found(box):
    box.steps(f"""
        - run: echo old > f
        - {{{UP}, with: {{path: f}}}}
        - run: echo new > f
        - {{{UP}, with: {{path: f, overwrite: true}}}}
        - {{{UP}, with: {{name: none, path: absent}}}}
        - {{{DOWN}, with: {{name: artifact, path: got}}}}
        - run: mark $(cat got/f)
    """)
    assert "Warning: No files were found" in box.run().text
    assert box.marks == ["new"]
    assert [artifact["name"] for artifact in box.stoker("artifacts", "--json").json["artifacts"]] == ["artifact"]


def test_merge(box):
    merge = "uses: actions/upload-artifact/merge@v4"
    box.steps(f"""
        - run: touch f g
        - {{{UP}, with: {{name: p1, path: f, retention-days: 1.5}}}}
        - {{{UP}, with: {{name: p2, path: g}}}}
        - {{{merge}}}
        - {{{merge}, with: {{name: apart, pattern: p*, separate-directories: true, delete-merged: true}}}}
        - run: rm f g
        - {{{DOWN}}}
        - {LIST}
        - {{{merge}, with: {{pattern: p*}}}}
    """)
    assert "no artifact that fits 'p*'" in box.run(status=1).text
    assert box.marks == ["./apart/p1/f ./apart/p2/g ./merged-artifacts/f ./merged-artifacts/g"]
