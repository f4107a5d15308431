"""JavaScript actions, their services and the built-in actions, in a job with a container."""

import json

import pytest
from support.engines import FULL, SMALL, container
from support.node import TOOLKIT, action, configure, give_node, needs_node, needs_toolkit, script, toolkit_action
from support.users import as_user

pytestmark = needs_node()

UP, DOWN = "uses: actions/upload-artifact@v4", "uses: actions/download-artifact@v4"


@needs_toolkit
def test_the_toolkit_in_a_container_with_no_network(docker_box):
    box = docker_box
    give_node(box)
    toolkit_action(box)
    outside = "await cache.saveCache(['host'], 'host'); await artifact.uploadArtifact('host', ['host'], '.');"
    inside = """
        mark(process.cwd(), await cache.restoreCache(['host'], 'host'));
        await artifact.downloadArtifact((await artifact.getArtifact('host')).artifact.id, {path: 'got'});
        await artifact.uploadArtifact('inner', ['host'], '.');
        delete process.env.ACTIONS_CACHE_SERVICE_V2;
        await cache.saveCache(['got'], 'inner'); fs.rmSync('got', {recursive: true});
        core.exportVariable('KEY', await cache.restoreCache(['got'], 'in'));
    """
    box.jobs(f"""
        host:
          steps:
            - run: head -c 9000000 /dev/urandom > host; mark $(cksum < host)
            - {script(outside)}
        inner:
          needs: host
          {container(box, box.engine.image(FULL), [f"{TOOLKIT}:{TOOLKIT}:ro"], options="--network none").strip()}
          steps:
            - {script(inside)}
            - {{{DOWN}, with: {{name: inner, path: again}}}}
            - run: mark $KEY; for file in host got/host again/host; do mark $(cksum < $file); done
    """)
    box.run()
    assert box.marks[1:] == ["/__w/repo/repo host", "inner", *box.marks[:1] * 3]
    assert not box.leftovers()


def test_stages_and_matchers_for_a_user_who_is_not_root(docker_box):
    box = docker_box
    give_node(box)
    matcher = {"owner": "m", "pattern": [{"regexp": "^(.*): (bad.*)", "file": 1, "message": 2}]}
    pre = "require('fs').appendFileSync(env.GITHUB_STATE, 'n=1'); console.log(`::add-matcher::${__dirname}/m.json`)"
    main = "fetch(env.ACTIONS_CACHE_URL).then((r) => mark(r.status, process.getuid(), env['INPUT_A-B'], __dirname))"
    files = action(head="inputs: {a-b: {}}", pre=pre, main=main, post="mark('post', env.STATE_n)")
    box.remote("o/a", files | {"m.json": json.dumps({"problemMatcher": [matcher]})})
    steps = """
        - run: 'touch k.cu; echo "$PWD/k.cu: bad index"; pkill node || true'
        - {uses: o/a@main, with: {a-b: '${{ github.workspace }}'}}
    """
    box.steps(steps, job=container(box, box.engine.image(FULL), options="--user user"))
    (box.top / "mark").chmod(0o666)
    as_user(box)
    box.run()
    assert box.marks == ["401 1234 /__w/repo/repo /__w/_actions/o/a/main", "post 1"]
    assert box.stoker("show", "--json").json["jobs"][0]["annotations"][0]["file"] == "k.cu"


def test_host_node_is_copied_in_and_a_docker_action_reaches_the_services(docker_box):
    box = docker_box
    configure(box, '[actions]\nnode_mirror = ""')
    box.command("node", "case $1 in -p) echo 20.0.0 $0;; *relay*) echo port 1;; *) mark ${0%/*/*};; esac")
    box.remote("o/a", action(main=""))
    ask = 'wget -S --header "Authorization: Bearer $ACTIONS_RUNTIME_TOKEN" "${ACTIONS_CACHE_URL}$1" 2> answer'
    box.write("ask", f"{ask}\n")
    steps = f"""
        - uses: actions/checkout@v4
        - uses: o/a@main
        - {{uses: 'docker://{SMALL}', with: {{args: 'sh ask _apis/artifactcache/cache?keys=k'}}}}
        - run: mark $(grep HTTP/1 answer)
    """
    box.steps(steps, job=container(box))
    box.run()
    assert box.marks == ["/__t/host-node", "HTTP/1.1 204 No Content"]


def test_an_image_in_which_node_cannot_start(docker_box):
    give_node(docker_box)
    docker_box.remote("o/a", action(main=""))
    docker_box.steps("- uses: o/a@main", job=container(docker_box))
    assert "install Node 20 in the job's image" in docker_box.run(status=3).text


@pytest.mark.parametrize("folder", ["/opt/only-here", "$HOME/mounted"])
def test_built_in_actions_take_paths_as_the_container_sees_them(docker_box, folder):
    box, written = docker_box, folder.replace("$HOME", "~")
    cache = f'{{uses: actions/cache@v4, with: {{key: k, path: "{written}/tree\\n{written}/file"}}}}'
    box.jobs(f"""
        save:
          {container(box).strip()}
          steps:
            - {cache}
            - run: |
                mkdir -p {folder}/tree results; ln -s {folder}/tree linked; ln -s {folder}/file results/link
                cd {folder}; echo 'mark ran' > tree/tool; chmod 750 tree/tool; touch -t 200102030405 tree/tool
                echo text > file
            - {{{UP}, with: {{name: a, path: "{written}/*\\n!{written}/file"}}}}
            - {{{UP}, with: {{name: b, path: "linked/t*\\n${{{{ github.workspace }}}}/results"}}}}
        restore:
          needs: save
          {container(box).strip()}
          steps:
            - {cache}
            - run: cd {folder}; tree/tool; mark $(cat file) $(stat -c %a tree/tool) $(date -r tree/tool +%Y)
            - {{{DOWN}, id: d, with: {{path: {written}/got}}}}
            - run: cd ${{{{ steps.d.outputs.download-path }}}}; mark $(find . -type f | sort) $(cat b/results/link)
    """)
    box.run()
    assert box.marks == ["ran", "text 750 2001", "./a/tree/tool ./b/linked/tool ./b/results/link text"]
