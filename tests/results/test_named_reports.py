"""Reports that a runner's `reports` key or a step of github-action-benchmark names."""

import json

import pytest
from support.reports import junit, stored

from stoker.config.files import load
from stoker.errors import StokerError
from stoker.store.store import Store


def test_named_files_are_read_or_get_a_warning(box):
    patterns = ["*/site-packages/**/*.html", "linked/*.xml", "absent.xml", "notes.txt", "pipe", "!samples/*"]
    box.write("stoker.toml", f'[runners."*"]\nreports = {json.dumps(patterns)}')
    box.steps(f"""
        - run: |
            mkdir -p lib/site-packages/k samples "$RUNNER_TEMP/logs"; ln -s "$RUNNER_TEMP/logs" linked
            echo '{junit(["named"])}' > lib/site-packages/k/r.html
            echo '{junit(["linked"])}' > linked/r.xml
            echo '{junit(["found"])}' > r.xml
            echo '{junit(failed=["sample"])}' > samples/r.xml
            echo hello > notes.txt; mkfifo pipe
        - uses: actions/upload-artifact@v4
          with: {{path: samples}}
    """)
    text = box.stoker("run").text
    assert stored(box) == {"a": {"named": (1, 0), "linked": (1, 0), "found": (1, 0)}}
    assert "names absent.xml, but the job left no such file" in text
    assert "names notes.txt, but it holds no results" in text
    assert "names pipe, but it cannot be read: it is not a regular file" in text


@pytest.mark.parametrize("pattern", ["/tmp/r.xml", "~/r.xml", "../r.xml", "", "!", "out/**", "a**/r.xml"])
def test_a_pattern_must_name_files_in_the_workspace(tmp_path, pattern):
    (tmp_path / "c.toml").write_text(f'[runners.gpu]\nreports = ["{pattern}"]')
    with pytest.raises(StokerError, match=r"c\.toml:2: 'reports' cannot hold"):
        load(None, tmp_path / "c.toml")


def test_the_actions_step_says_which_direction_is_better(box):
    box.steps("""
        - run: |
            echo '[{"name": "hits", "unit": "%", "value": 90}]' > out.json
        - if: github.ref == 'refs/heads/release'
          uses: benchmark-action/github-action-benchmark@v1
          with: {tool: customBiggerIsBetter, output-file-path: "${{ github.workspace }}/out.json"}
    """)
    action = "name: a\nruns: {using: composite, steps: [{run: 'true', shell: bash}]}"
    box.git("tag", "v1", folder=box.remote("benchmark-action/github-action-benchmark", {"action.yml": action}))
    box.run()
    with Store(box.store) as store:
        (series,) = store.results.series(store.observations.latest(*store.observations.projects()))
    assert (series.benchmark, series.better) == ("hits", "higher")
