# A job's container, a service and Docker actions.
job:
  env: {LEVEL: job}
  container:
    image: stoker-test/parity
    env: {LEVEL: container, OWN: container, EMPTY: ""}
    options: --hostname "named" --cpu-shares 512
  services:
    web: {image: "stoker-test/parity-service", ports: [80], env: {GREETING: hello}}
files:
  a.txt: a
  added/wrap: "#!/bin/sh\nexec sh \"$1\"\n"
  added/tool: "#!/bin/sh\necho added\n"
  words: "#!/bin/sh\ntag=$1; shift; for word; do printf '%s[%s]' \"$tag\" \"$word\" | tr '\\n' '~'; echo; done\n"
behaviours:
  the default shell in a container is sh:
    - run: echo "@@ ${BASH_VERSION:+bash} $- $(id -u) $(hostname)"
  paths in a container:
    - run: echo "@@ $PWD $HOME $GITHUB_WORKSPACE $RUNNER_TEMP $RUNNER_WORKSPACE $GITHUB_EVENT_PATH ${GITHUB_ENV%/*}"
    - run: echo "@@ ${{ github.workspace }} ${{ runner.temp }}"
  a path at the start of a variable is translated:
    - {run: 'echo "@@ $A"; test "$B" != x/__w/repo/repo', env: {A: "${{ github.workspace }}/a", B: "x${{ github.workspace }}"}}
  the job's env outranks the container's, which outranks the image's:
    - run: echo "@@ $LEVEL $OWN $FROM_IMAGE [${{ env.OWN }}] ${EMPTY-unset} $CI $GITHUB_ACTIONS"
  standard input and signals in a container:
    - run: test -p /dev/stdin && echo "@@ pipe with $(wc -c) bytes"; grep SigIgn /proc/self/status | sed 's/^/@@ /'
  a shell's own variables reach a step in a container:
    - {run: 'echo "@@ $SHELLOPTS $PS4"', env: {SHELLOPTS: pipefail, PS4: mine}}
  a variable in a container can have several lines:
    - {run: 'echo "@@ $A" | tr "\n" "~"; echo', env: {A: "a\n'b\" $c"}}
  a step's PATH holds in a container until a folder is added:
    - {run: 'echo "@@ ${PATH##*:}"', env: {PATH: "/usr/bin:/bin:/own"}}
    - run: echo "$PWD/added" >> "$GITHUB_PATH"
    - {run: 'echo "@@ $(tool) ${PATH##*:}"', env: {PATH: "/usr/bin:/bin:/own"}}
  a shell in a container can be relative:
    - {run: 'echo "@@ ran"', shell: "./added/wrap {0}"}
  a missing working directory fails the step in a container:
    - {run: 'echo "@@ ran"', working-directory: missing}
  hashFiles works in a container:
    - run: echo "@@ ${{ hashFiles('a.txt') }}"
  an action's path in a container:
    - remote-action: {runs: {using: composite, steps: [{run: 'echo "@@ $GITHUB_ACTION_PATH ${{ github.action_path }}"', shell: sh}]}}
  a service is reached by its name:
    - run: echo "@@ $(wget -qO- http://web/greeting)"
  the job context describes the containers:
    - run: echo "@@ ${{ job.container.id != '' }} ${{ job.container.network == job.services.web.network }} ${{ job.services.web.ports['80'] > 0 }}"
  a Docker action's args are split as a shell's are:
    - uses: docker://stoker-test/parity
      with: {entrypoint: /github/workspace/words, args: "@@ \"a b\" 'c d' $HOME e\nf \"g\"\"h\" \"i\n"}
  a newline at the end of args is dropped:
    - {uses: "docker://stoker-test/parity", with: {entrypoint: ./words, args: "@@ a\n"}}
  a local action's image needs no prefix:
    - action: {runs: {using: docker, image: stoker-test/parity, entrypoint: ./words, args: ["@@", a]}}
  a folder with only a Dockerfile is an action:
    - run: mkdir only; printf 'FROM stoker-test/parity\nENTRYPOINT ["echo", "@@"]\n' > only/Dockerfile
    - {uses: ./only, with: {args: given}}
  an action's empty args leave the image's command:
    - with: {args: unused}
      action: {runs: {using: docker, image: Dockerfile, args: []}}
      files: {Dockerfile: "FROM stoker-test/parity\nCMD [\"echo\", \"@@ command\"]\n"}
  an action's own args stay whole:
    - with: {a: "x \"y\"\nz", args: unused}
      action: {runs: {using: docker, image: "docker://stoker-test/parity", entrypoint: ./words, args: ["@@", "${{ inputs.a }}", "", 1.0]}}
  an action's arg can end in a backslash:
    - action: {runs: {using: docker, image: "docker://stoker-test/parity", entrypoint: ./words, args: ["@@", 'a\', b]}}
  paths and variables of a Docker action:
    - with: {Path: "${{ github.workspace }}/a"}
      action:
        runs:
          using: docker
          image: docker://stoker-test/parity
          env: {LEVEL: action, DEFAULT: "${{ inputs.path != '' }}"}
          args:
            - sh
            - -c
            - |
              echo "@@ $PWD $HOME $GITHUB_WORKSPACE $GITHUB_EVENT_PATH ${GITHUB_ENV%/*} $LEVEL $DEFAULT [$OWN] $CI"
              echo "@@ $(wget -qO- http://web/greeting)"; test -p /dev/stdin || echo "@@ no pipe"
              echo a=1 >> "$GITHUB_OUTPUT"; echo shared > "$HOME/file"; exit 3
    - run: echo "@@ $(cat ~/file)"
  a Docker action is built, and has a post stage:
    - with: {a: given}
      action: {runs: {using: docker, image: Dockerfile, post-entrypoint: /stage, args: [arg]}}
      files:
        Dockerfile: "FROM stoker-test/parity\nCOPY stage /\nENTRYPOINT [\"/stage\", \"main\"]\n"
        stage: "#!/bin/sh\necho \"@@ $* $INPUT_A [$STATE_a]\"; echo a=kept >> \"$GITHUB_STATE\"\n"
differences:
  an action's arg can end in a backslash: "An entry of a Docker action's `args` that ends in a backslash"
