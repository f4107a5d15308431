"""File commands, workflow commands, annotations and summaries."""

import pytest


def test_file_commands(box):
    box.steps("""
        - id: s
          run: |
            printf 'plain= a=b<<c \\nlong<<END\\none\\n\\ntwo\\nEND\\n' >> $GITHUB_OUTPUT
            printf '/first\\n/second\\n/first\\n' >> $GITHUB_PATH
            echo NODE_OPTIONS=x >> $GITHUB_ENV
        - env: {OUT: '${{ toJSON(steps.s.outputs) }}'}
          run: mark $OUT; mark $(echo $PATH | cut -f2,3 -d:) "[$NODE_OPTIONS]"
    """)
    box.env.pop("NODE_OPTIONS", None)
    box.run()
    assert box.marks == ['{ "plain": " a=b<<c ", "long": "one\\n\\ntwo" }', "/first:/second []"]


@pytest.mark.parametrize(("line", "cause"), [("no equals sign", "not an assignment"), ("X<<END", "never closed")])
def test_malformed_file_fails_the_step_and_keeps_what_came_before(box, line, cause):
    box.steps(f"""
        - run: printf 'A=1\\n{line}\\n' >> $GITHUB_ENV
        - {{if: failure(), run: mark $A}}
    """)
    assert cause in box.run(status=1).text
    assert box.marks == ["1"]


def test_annotations_and_summaries_are_stored(box):
    box.steps("""
        - run: |
            echo "::error file=k.cu,line=7,title=A%3A b::first%0Asecond 100%25"
            echo "  ::WARNING::careful" >&2
            echo "### Speed" >> $GITHUB_STEP_SUMMARY
    """)
    box.run()
    (job,) = box.stoker("show", "--json").json["jobs"]
    error, warning = job["annotations"]
    assert (error["file"], error["line"], error["title"], error["message"]) == ("k.cu", 7, "A: b", "first\nsecond 100%")
    assert (warning["level"], warning["message"]) == ("warning", "careful")
    assert job["steps"][0]["summary"] == "### Speed\n"


def test_stop_commands_and_old_commands(box):
    box.steps("""
        - id: s
          run: |
            echo "::set-output name=a::1"
            echo "::stop-commands::pause"; echo "::set-output name=b::2"; echo "::pause::"
            echo "text ##[set-output name=c]3"
        - run: mark ${{ join(steps.s.outputs.*, '+') }}
        - run: echo "::set-env name=X::1"
    """)
    assert "::set-env:: is disabled" in box.run(status=1).text
    assert box.marks == ["1+3"]


def test_debug_lines_are_shown_only_with_actions_step_debug(box):
    box.steps("- {name: s, run: 'echo ::debug::detail'}")
    assert "detail" not in box.run().text
    assert "Debug: detail" in box.run("--var", "ACTIONS_STEP_DEBUG=true").text


def test_odd_tokens_and_names(box):
    box.steps("""
        - id: s
          run: |
            echo "::stop-commands::a:b"; echo "::set-output name=hidden::1"; echo "::a:b::"
            echo "::set-output name=V::first"; echo v=last >> $GITHUB_OUTPUT
        - run: mark ${{ join(steps.s.outputs.*, '+') }} ${{ steps.s.outputs.V }}
    """)
    box.run()
    assert box.marks == ["last last"]


def test_a_line_quoted_in_an_error_stays_masked(box):
    box.steps("""
        - run: printf '%195s%s\\n' '' "$S" >> $GITHUB_ENV; echo "::echo::$S"
          env: {S: '${{ secrets.S }}'}
    """)
    text = box.run("--secret", "S=hush\\'\"\thush", status=1).text
    assert "not an assignment" in text and "takes on or off" in text
    assert "hush" not in text
