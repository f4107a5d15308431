"""A secret stays hidden after real shells and libraries have quoted, encoded, wrapped or coloured it."""

import base64
import json
import random
import re
import shutil
import sys
import threading

import pytest
import yaml
from support.hosts import amd_host

from stoker.masking.inherited import find_credentials
from stoker.masking.masker import Masker

SECRET = 'Xk7pa\'ss "w$rd"!/é+\\&<Q2zz>%41\t(Vv9m)`😀~End5'
WORDS = ("Xk7pa", "Q2zz", "Vv9m", "End5")
PYTHON = """
import csv, html, json, os, pprint, re, shlex, subprocess, sys, urllib.parse as url, xml.sax.saxutils as xml
import markupsafe, yaml
secret = os.environ["S"]
for form in (repr, ascii, shlex.quote, json.dumps, html.escape, xml.quoteattr, re.escape, url.quote, url.quote_plus,
             markupsafe.escape, lambda s: s.encode(), lambda s: url.quote(url.quote(s)), lambda s: repr(json.dumps(s)),
             lambda s: json.dumps(json.dumps(s)), lambda s: yaml.dump(s, width=999), lambda s: repr(shlex.quote(s)),
             lambda s: s.encode("ascii", "xmlcharrefreplace"), lambda s: subprocess.list2cmdline([s]),
             lambda s: json.dumps(s).replace("/", "\\\\/"),
             lambda s: re.sub("%..", lambda m: m[0].lower(), url.quote(s))):
    print("form:", form(secret))
csv.writer(sys.stdout).writerow(["form:", secret])
sys.stdout.flush()
sys.stdout.buffer.write(f"form: {secret.split('!')[0]}".encode() + b"\\0" + f"!{secret.split('!')[1]}\\n".encode())
"""


def shown(box, *arguments):
    return box.run(*arguments).text + box.stoker("logs").text


def stored(box):
    return b"".join(path.read_bytes() for path in box.store.rglob("*") if path.is_file())


def test_a_secret_quoted_by_shells_and_libraries_is_masked(box):
    box.write("forms.py", PYTHON, box.top)
    box.steps(
        f"""
        - run: |
            for locale in C C.UTF-8; do
              LC_ALL=$locale bash -xc 'true "$S"; printf "form: %q\\n" "$S"; echo "form: ${{S@Q}}"; declare -p S'
              LC_ALL=$locale /usr/bin/printf 'form: %q\\n' "$S"
            done
            sh -c 'export -p' | grep ' S='
            echo "form: $S" | grep --color=always -e 'pa' -e 'zz'
            {sys.executable} {box.top}/forms.py
        """,
        job="env: {S: '${{ secrets.S }}'}",
    )
    text = shown(box, "--secret", f"S={SECRET}")
    assert text.count("form:") > 50
    assert [line for line in text.splitlines() if any(word in line for word in (*WORDS, "Xk7"))] == []


@pytest.mark.parametrize("before", ["", "u", "us", "user:"])
@pytest.mark.parametrize("width", [60, 64, 76])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, lambda data: data.hex().encode()])
def test_an_encoded_and_wrapped_secret_is_masked(before, width, encode):
    secret = "".join(random.Random(1).choices("abcXYZ019?>~", k=120))
    encoded = encode(f"{before}{secret}\n".encode())
    lines = b"".join(encoded[start : start + width] + b"\n" for start in range(0, len(encoded), width))
    masked = Masker([secret]).mask(lines)
    assert len(re.sub(rb"[*\n]", b"", masked)) <= 12
    assert masked.count(b"\n") == lines.count(b"\n")


@pytest.mark.parametrize("style", [None, "'", '"'])
def test_a_secret_that_yaml_folds_at_a_space_is_masked(style):
    secret = "correct horse battery staple " * 4 + "end"
    folded = yaml.dump({"password": secret}, default_style=style)
    assert folded.count("\n") > 1 and "horse" not in Masker([secret]).text(folded)


def test_text_with_different_punctuation_is_not_masked():
    text = "my_org.name my-org-name my-org%2Fname"
    assert Masker(["my-org.name"]).text(text) == text


def test_a_secret_full_of_quotes_is_matched_without_endless_backtracking():
    secret = "word" + "'\\-" * 60 + "end"
    assert Masker([secret]).text("word" + "'\\\\\\-" * 60 + "other") != "***"
    assert Masker([secret]).text(json.dumps(repr(secret))).count("***") == 1


def test_masks_added_concurrently_all_apply():
    masker, names = Masker(), [[f"hidden-{side}-{n}-x" for n in range(300)] for side in "abcd"]
    threads = [threading.Thread(target=lambda own=own: [masker.add(name) for name in own]) for own in names]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert "hidden" not in masker.text(" ".join(name for own in names for name in own))


def test_inherited_credentials_are_masked_and_still_work(box):
    box.env |= {"HF_TOKEN": "hf_madeup7731abcdefgh", "PIP_INDEX_URL": "https://me:madeup%4099@localhost/simple"}
    box.steps('- run: env; mark "$HF_TOKEN"; echo "$HF_TOKEN" >> $GITHUB_STEP_SUMMARY')
    text = shown(box)
    assert "HF_TOKEN=***" in text and "madeup" not in text and b"madeup" not in stored(box)
    assert box.marks == ["hf_madeup7731abcdefgh"]


@pytest.mark.parametrize(
    ("name", "value", "is_credential"),
    [
        *((name, "abcd1234efgh", True) for name in "WANDB_API_KEY PGPASSWORD AWS_SECRET_ACCESS_KEY GH_PAT".split()),
        *((name, "abcd1234efgh", True) for name in "SSHPASS DB_PW S3_SECRETKEY S3_ACCESSKEY REGISTRY_CREDS".split()),
        ("API_TOKEN", "1234567890123456", True),
        ("npm_config__authToken", "abcd1234efgh", True),
        ("AWS_SECRET_ACCESS_KEY", "/abcd1234/efgh", True),
        ("MINE", "ghp_" + "a1" * 18, True),
        ("TOKENIZERS_PARALLELISM", "disabled", False),
        ("MAX_TOKENS", "100000000", False),
        ("USE_TOKEN", "true", False),
        ("SECRET_SCANNING", "disabled", False),
        ("CACHE_KEY", "linux-cu124", False),
        ("OS_AUTH_URL", "http://localhost:5000/v3", False),
        ("BYPASS", "everything", False),
        ("HF_TOKEN_PATH", "cache/token", False),
        ("GOOGLE_APPLICATION_CREDENTIALS", shutil.which("sh"), False),
        ("GIT_AUTHOR_EMAIL", "test@localhost", False),
        ("REMOTE", "ssh://somebody@localhost/x", False),
    ],
)
def test_what_counts_as_a_credential(name, value, is_credential):
    assert find_credentials({name: value}) == ({value} if is_credential else set())


def test_a_credential_in_a_urls_query_is_found():
    assert find_credentials({"DATA": "https://localhost/x?version=20240101&token=abcd1234efgh&a=b"}) == {"abcd1234efgh"}


def test_inherited_credentials_leave_ordinary_output_and_job_outputs_alone(box):
    box.env["GOOGLE_CREDENTIALS"] = json.dumps({"scopes": ["all"], "private_key": "madeup7731"}, indent=2)
    box.env["DATABASE_URL"] = "postgres://postgres:postgres@localhost/test"
    box.jobs("""
        a:
          outputs: {matrix: '${{ steps.legs.outputs.matrix }}'}
          steps:
            - id: legs
              run: |
                echo 'matrix={"database": ["postgres"], "tests": ["all"]}' | tee -a $GITHUB_OUTPUT
                echo "$GOOGLE_CREDENTIALS"
        b:
          needs: a
          strategy: {matrix: '${{ fromJSON(needs.a.outputs.matrix) }}'}
          steps: [{run: 'mark ${{ matrix.database }}'}]
    """)
    text = shown(box)
    assert box.marks == ["postgres"] and "madeup" not in text


def test_a_secret_in_an_artifacts_name_or_a_cache_key_is_not_stored(box):
    box.jobs("""
        a:
          steps:
            - run: echo "${{ vars.TEXT }}" > file
            - {uses: actions/upload-artifact@v4, with: {name: 'out-${{ secrets.S }}', path: file}}
            - {uses: actions/upload-artifact@v4, with: {name: kernels-wheel, path: file}}
            - {uses: actions/cache/save@v4, with: {key: 'key-${{ secrets.S }}-1', path: file}}
        b:
          needs: a
          steps:
            - {uses: actions/download-artifact@v4, with: {name: 'out-${{ secrets.S }}', path: got}}
            - {id: exact, uses: actions/cache/restore@v4, with: {key: 'key-${{ secrets.S }}-1', path: file}}
            - {uses: actions/cache/restore@v4, with: {key: none, restore-keys: 'key-${{ secrets.S }}-', path: file}}
            - run: mark $(cat got/file file) ${{ steps.exact.outputs.cache-hit }}
    """)
    for number in (1, 2):
        box.run("--secret", f"S=hush-hush-{number}", "--secret", "OWNER=kernels", "--var", f"TEXT={number}")
    assert box.marks == ["1 1 true", "2 2 true"]
    assert b"hush-hush" not in stored(box)
    assert "kernels-wheel" in box.stoker("artifacts").text


def test_an_aliased_artifact_is_found_by_a_job_that_spells_the_secret_out(box):
    box.jobs("""
        a:
          steps:
            - run: echo built > file
            - {uses: actions/upload-artifact@v4, with: {name: '${{ secrets.OWNER }}-wheel', path: file}}
        b:
          needs: a
          steps:
            - {uses: actions/download-artifact@v4, with: {name: kernels-wheel}}
            - run: mark $(cat file)
    """)
    box.run("--secret", "OWNER=kernels")
    assert box.marks == ["built"]


def test_an_inherited_credential_that_the_check_command_prints_is_masked(box):
    amd_host(box.host, 1)
    box.env["HF_TOKEN"] = "hf_madeup7731abcdefgh"
    box.write("stoker.toml", """[health]\ncommand = 'echo "$HF_TOKEN was refused"; false'""")
    box.steps("- run: 'true'", "runs-on: gpu")
    text = box.run(status=3).text + box.stoker("logs").text + box.stoker("quarantine", "list").text
    assert "*** was refused" in text and "madeup" not in text and b"madeup" not in stored(box)
