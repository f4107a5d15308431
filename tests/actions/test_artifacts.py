import pytest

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


@pytest.mark.parametrize(
    ("path", "files"),
    [("a/b/x", "x"), ("a/b", "x"), ("a/*/x", "b/x c/x"), ("a/b/x\\na/c/x", "b/x c/x"), ("**/x", "a/b/x a/c/x")],
)
def test_names_are_relative_to_the_common_ancestor(box, path, files):
    box.steps(f'- run: mkdir -p a/b a/c; touch a/b/x a/c/x\n- {{{UP}, with: {{path: "{path}"}}}}')
    box.run()
    box.stoker("artifacts", "--to", box.top / "got")
    folder = box.top / "got/artifact"
    assert sorted(str(path.relative_to(folder)) for path in folder.rglob("x")) == files.split()
    assert "already holds files" in box.stoker("artifacts", "--to", box.top / "got", status=2).text


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (f"{UP}, with: {{name: first, path: f}}", "already has an artifact named 'first'"),
        (f"{UP}, with: {{name: a/b, path: f}}", "holds a slash"),
        (f"{UP}, with: {{path: absent, if-no-files-found: error}}", "No files were found"),
        (f"{DOWN}, with: {{name: frist}}", "did you mean 'first'"),
    ],
)
def test_invalid_inputs_are_rejected(box, step, cause):
    box.steps(f"- run: touch f\n- {{{UP}, with: {{name: first, path: f}}}}\n- {{{step}}}")
    assert cause in box.run(status=1).text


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
