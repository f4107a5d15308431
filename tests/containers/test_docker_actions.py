"""Docker actions, against real engines."""

import signal

from support.engines import SMALL, container

ENTRY = """
    #!/bin/sh
    stage=$(basename $0)
    echo "$stage|$PWD|$HOME|$INPUT_WHO|$FROM_ACTION|$OVERRIDDEN|$STATE_seen|$#|$1|$2" | tee -a /github/workspace/record
    echo seen=$stage >> $GITHUB_STATE
    echo greeting=hello >> $GITHUB_OUTPUT
"""
ACTION = """
    name: Greet
    inputs: {who: {default: world}}
    runs:
      using: docker
      image: docker/Dockerfile
      pre-entrypoint: /pre
      post-entrypoint: /post
      args: ['to ${{ inputs.who }}', '']
      env: {FROM_ACTION: '${{ inputs.who }}', OVERRIDDEN: action}
"""
DOCKERFILE = """
    FROM example.test/base:1 AS first
    COPY entry /main
    RUN chmod +x /main && ln /main /pre && ln /main /post
    FROM first
    ENTRYPOINT ["/main"]
"""


def test_an_action_that_is_built_with_pre_and_post(engine_box):
    box = engine_box
    box.write("stoker.toml", f'[containers.images]\n"example.test/base" = "{SMALL}"')
    folder = box.remote("acme/greet", {"action.yml": ACTION, "docker/Dockerfile": DOCKERFILE, "docker/entry": ENTRY})
    box.git("tag", "v1", folder=folder)
    box.steps("""
        - {id: greet, uses: acme/greet@v1, with: {who: you}, env: {OVERRIDDEN: step}}
        - run: mark ${{ steps.greet.outputs.greeting }} $(wc -l < record)
    """)
    text = box.run().text
    for stage, seen in (("pre", ""), ("main", "pre"), ("post", "main")):
        assert f"{stage}|/github/workspace|/github/home|you|you|step|{seen}|2|to you|" in text
    assert (box.marks, box.engine.containers()) == (["hello 2"], [])


def test_an_image_as_a_step_beside_the_jobs_container(docker_box):
    box = docker_box
    box.write("file", "content")
    box.write(
        "script",
        """
        served=$(wget -qO- web/group | wc -l)
        echo "$1|$INPUT_PLACE|$GITHUB_WORKSPACE|$RUNNER_TEMP|${GITHUB_ENV%/*}|$(cat ~/note)|$served"
        echo "::error file=/github/workspace/file,line=2::look"
        echo LATER=later >> $INPUT_NAMED
        exit 5
        """,
    )
    box.steps(
        f"""
        - uses: actions/checkout@v4
        - run: echo shared > ~/note
        - uses: docker://{SMALL}
          with:
            entrypoint: sh
            args: script "two words"
            place: ${{{{ github.workspace }}}}/file
            named: ${{{{ github.env }}}}
        - {{if: failure(), run: mark $LATER}}
        """,
        job=container(box) + f"services: {{web: {{image: {SMALL}, command: httpd -f -h /etc}}}}",
    )
    text = box.run(status=1).text
    assert (
        "two words|/github/workspace/file|/github/workspace|/github/runner_temp|/github/file_commands|shared|4" in text
    )
    assert "exit code 5" in text
    (job,) = box.stoker("show", "--json").json["jobs"]
    assert "file" in [annotation.get("file") for annotation in job["annotations"]]
    assert box.marks == ["later"]


def test_a_cancel_reaches_the_actions_processes(engine_box):
    box = engine_box
    box.write(
        "script", """sh -c 'trap "echo child was told; exit" INT; echo started; while :; do sleep 0.1; done'; :"""
    )
    box.steps(f"- uses: actions/checkout@v4\n- {{uses: 'docker://{SMALL}', with: {{args: sh script}}}}")
    run = box.start("run")
    run.wait_for_output("started")
    run.process.send_signal(signal.SIGINT)
    assert "child was told" in run.finish(130).text
    assert box.engine.containers() == []


def test_actions_that_cannot_run(engine_box):
    box = engine_box
    box.write("broken/Dockerfile", f"FROM {SMALL}\nRUN exit 4")
    box.write("lost/action.yml", "runs: {using: docker, image: Dockerfile}")
    box.steps(f"""
        - uses: actions/checkout@v4
        - {{uses: ./broken, continue-on-error: true}}
        - {{uses: ./lost, continue-on-error: true}}
        - {{uses: 'docker://{SMALL}', with: {{entrypoint: no-such-program}}}}
    """)
    text = box.run(status=1).text
    assert "cannot build the action's image" in text
    assert "./lost has no Dockerfile" in text
    assert "cannot start the action's container" in text
