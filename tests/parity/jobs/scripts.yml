# How a `run:` step is started: its shell, process, folder and variables.
workflow:
  env: {LEVEL: workflow, FROM_WORKFLOW: workflow, NUMBER: 1.50, TRUTH: true, NOTHING: null}
job:
  env: {LEVEL: job, FROM_JOB: "${{ vars.VARIABLE }}"}
  outputs: {kept: "${{ steps.exported.outputs.kept }}", secret: "${{ secrets.SECRET }}", empty: "${{ env.UNSET }}"}
files:
  folder/file: text
  with space/file: text
  tools/wrap: "#!/bin/sh\nexec sh \"$1\"\n"
  tools/words: "#!/bin/sh\ntag=$(cat \"$1\"); shift; for word; do printf '%s[%s]\\n' \"$tag\" \"$word\" | tr '\\n' '~'; echo; done\n"
  added/first/which-one: "#!/bin/sh\necho first\n"
  added/second/which-one: "#!/bin/sh\necho second\n"
behaviours:
  the default shell is bash with -e alone:
    - run: echo "@@ ${BASH_VERSION:+bash} $-"; false | true; echo "@@ went on"; false; echo "@@ too far"
  shell bash adds pipefail:
    - {run: 'echo "@@ $- $SHELLOPTS"; false | true; echo "@@ too far"', shell: bash}
  shell sh stops at a failure:
    - {run: 'echo "@@ $-"; false; echo "@@ too far"', shell: sh}
  a custom shell has no -e:
    - {run: 'false; echo "@@ went on"', shell: "bash {0}"}
  a shell by its absolute path:
    - {run: 'echo "@@ $-"', shell: "/bin/sh -u {0}"}
  a shell needs a place for the script:
    - {run: 'echo "@@ ran"', shell: bash -e}
    - {run: 'echo "@@ ran"', shell: /bin/bash}
  a known shell may have spaces after it:
    - {run: 'echo "@@ $SHELLOPTS"', shell: "bash  "}
  a shell's name has one case:
    - {run: 'echo "@@ ran"', shell: Bash}
  a missing shell fails the step:
    - {run: 'echo "@@ ran"', shell: "no-such-shell {0}"}
  a shell is not found by a relative path:
    - {run: 'echo "@@ ran"', shell: "./tools/wrap {0}"}
    - {run: 'echo "@@ ran"', shell: "tools/wrap {0}"}
  a shell is not found by the step's PATH:
    - {run: 'echo "@@ ran"', shell: "wrap {0}", env: {PATH: "${{ github.workspace }}/tools:/usr/bin:/bin"}}
  a shell is found in a folder of GITHUB_PATH:
    - run: echo "$PWD/tools" >> "$GITHUB_PATH"
    - {run: 'echo "@@ ran"', shell: "wrap {0}"}
  the script's extension follows the shell:
    - {run: 'echo "@@ ${0##*.}"', shell: "bash {0}"}
    - {run: 'case ${0##*/} in *.*) echo "@@ some" ;; *) echo "@@ none" ;; esac', shell: "dash {0}"}
  the script is in the temporary folder:
    - run: test "${0%/*}" = "$RUNNER_TEMP"
  double quotes group a shell's arguments:
    - {run: "@@", shell: 'words {0} "a b" c"d e"f ""'}
  single quotes do not group a shell's arguments:
    - {run: "@@", shell: "words {0} 'a b'"}
  backslashes in a shell's arguments:
    - {run: "@@", shell: 'words {0} a\b \"c\" d\\"e f" g\\\"h i\\'}
  two double quotes inside quotes are one:
    - {run: "@@", shell: 'words {0} "a""b" "c"""'}
  an unclosed quote runs to the end:
    - {run: "@@", shell: 'words {0} "a b'}
  a tab splits arguments and a newline does not:
    - {run: "@@", shell: "words {0} a\tb c\nd e\u00a0f"}
  a newline after a shell's arguments is part of the last:
    - {run: "@@", shell: "words {0} a\n"}
  doubled braces in a shell are single ones:
    - {run: "@@", shell: "words {0} {{a}} {{0}}"}
  other braces in a shell are refused:
    - {run: "@@", shell: "words {0} {a}"}
    - {run: "@@", shell: "words {0} {1}"}
  the script can be named twice, and inside a word:
    - {run: 'echo "@@ ran"', shell: 'sh -c "cmp {0} {0} && . {0}"'}
  a script keeps its bytes:
    - {run: "printf '@@ %s\\n' \"$(tail -n 1 \"$0\" | od -An -c | tr -s ' \\n' ' ')\"\n# é\r\n"}
  an exit status fails the step:
    - {run: exit 0}
    - {run: exit 78}
    - {run: exit 256}
  a signal fails the step:
    - {run: kill -9 $$}
  SIGPIPE is ignored, and no other signal:
    - run: grep -E 'Sig(Ign|Blk)' /proc/self/status | sed 's/^/@@ /'
    - {run: 'yes 2> /dev/null | head -1 > /dev/null || echo "@@ $?"', shell: bash}
  a step leads no process group:
    - run: exec setsid sh -c 'exit 3'
  standard input is a closed pipe:
    - run: test -p /dev/stdin && echo "@@ pipe with $(wc -c) bytes"
  output is no terminal:
    - run: test -p /dev/stdout && test -p /dev/stderr && ! (exec < /dev/tty) 2> /dev/null
  a step is the first choice of the OOM killer:
    - run: sleep 0.5; echo "@@ $(cat /proc/$$/oom_score_adj)"
  a background process outlives its step:
    - run: sleep 60 > /dev/null 2>&1 & echo $! > background
    - run: kill "$(cat background)"
  standard error is logged:
    - run: echo "@@ error" >&2
  the last line needs no newline:
    - run: printf '@@ unfinished'
  a step starts in the workspace:
    - run: test "$PWD" = "$GITHUB_WORKSPACE" && echo "@@ ${PWD#"$RUNNER_WORKSPACE"}"
  a working directory is relative to the workspace:
    - {run: 'echo "@@ ${PWD#"$GITHUB_WORKSPACE"}"', working-directory: with space}
    - {run: 'echo "@@ ${PWD#"$GITHUB_WORKSPACE"}"', working-directory: ./folder/../folder/}
  a working directory can be absolute:
    - {run: 'echo "@@ $PWD"', working-directory: /usr}
  a working directory is not expanded:
    - {run: 'echo "@@ ran"', working-directory: $GITHUB_WORKSPACE}
    - {run: 'echo "@@ ran"', working-directory: "~"}
  a missing working directory fails the step:
    - {run: 'echo "@@ ran"', working-directory: missing}
  the nearest env wins:
    - run: echo "@@ $LEVEL $FROM_WORKFLOW $FROM_JOB"
    - {run: 'echo "@@ $LEVEL ${{ env.LEVEL }}"', env: {LEVEL: step}}
  values of env become text:
    - run: echo "@@ $NUMBER $TRUTH [${NOTHING-unset}] $COMPUTED"
      env: {COMPUTED: "${{ 0x10 }} ${{ null }} ${{ 1 == 1 }}"}
  a step's env does not see itself:
    - {run: 'echo "@@ [$SECOND] $LEVEL"', env: {FIRST: one, SECOND: "${{ env.FIRST }}", LEVEL: "${{ env.LEVEL }}+"}}
  env is not expanded by a shell:
    - {run: 'echo "@@ $TEXT"', env: {TEXT: "$HOME ~ `id`"}}
  env can be one expression:
    - {run: 'echo "@@ $A $B"', env: "${{ fromJSON('{\"A\": 1, \"B\": true}') }}"}
  a variable's name can be unusual:
    - {run: 'env | grep -E "^(a-b|c\.d|1e)=" | sort | sed "s/^/@@ /"', env: {a-b: 1, c.d: 2, 1e: 3}}
  the env context minds case:
    - run: echo "@@ [${{ env.level }}] [${{ env.LEVEL }}]"
  the env context lacks the runner's variables:
    - run: echo "@@ [${{ env.HOME }}] [${{ env.GITHUB_SHA }}] [${{ env.CI }}]"
  the runner's variables cannot be overridden:
    - run: echo "@@ $GITHUB_JOB $RUNNER_OS $GITHUB_ACTIONS ${{ env.GITHUB_JOB }}"
      env: {GITHUB_JOB: mine, RUNNER_OS: mine, GITHUB_ACTIONS: mine}
  CI can be overridden:
    - run: echo "@@ $CI"
    - {run: 'echo "@@ [$CI]"', env: {CI: ""}}
  other variables with the runner's prefixes can be set:
    - {run: 'echo "@@ $GITHUB_TOKEN $RUNNER_KIND"', env: {GITHUB_TOKEN: mine, RUNNER_KIND: mine}}
  the runner sets these variables: # RUNNER_ENVIRONMENT comes from GitHub's service
    - run: env | grep -oE '^(GITHUB|RUNNER|ACTIONS|INPUT|STATE)_\w+' | grep -v ENVIRONMENT | sort | sed 's/^/@@ /'
  variables that describe the job:
    - run: echo "@@ $GITHUB_WORKFLOW $GITHUB_JOB $GITHUB_EVENT_NAME $GITHUB_REF $GITHUB_REF_TYPE $GITHUB_REF_PROTECTED"
    - run: echo "@@ $RUNNER_OS $RUNNER_ARCH [$GITHUB_HEAD_REF] [$GITHUB_ACTION_REF] [$GITHUB_ACTION_REPOSITORY]"
  contexts agree with variables:
    - run: |
        test "${{ runner.temp }} ${{ runner.tool_cache }}" = "$RUNNER_TEMP $RUNNER_TOOL_CACHE"
        test "${{ github.workspace }} ${{ github.event_path }}" = "$GITHUB_WORKSPACE $GITHUB_EVENT_PATH"
        test "${{ github.env }} ${{ github.path }} ${{ github.output }}" = "$GITHUB_ENV $GITHUB_PATH $GITHUB_OUTPUT"
  GITHUB_ACTION is the step's id:
    - {id: named, run: 'echo "@@ $GITHUB_ACTION ${{ github.action }}"'}
  the temporary folder can be emptied:
    - run: rm -rf "${RUNNER_TEMP:?}"/*
    - run: test -s "$GITHUB_EVENT_PATH" && echo A=1 >> "$GITHUB_OUTPUT"
  a step's PATH is searched after the added folders:
    - run: printf '%s\n' "$PWD/added/first" "$PWD/added/second" >> "$GITHUB_PATH"
    - {run: 'echo "@@ $(which-one) ${PATH##*:}"', env: {PATH: "${{ github.workspace }}/added/first:/bin"}}
  a folder that is added again moves to the front:
    - run: echo "$PWD/added/first" >> "$GITHUB_PATH"
    - run: echo "@@ $(which-one) $(echo "$PATH" | grep -o added/first | wc -l)"
  BASH_ENV is read:
    - run: echo 'FROM_FILE=yes' > start.sh
    - {run: 'echo "@@ $FROM_FILE"', shell: bash, env: {BASH_ENV: "${{ github.workspace }}/start.sh"}}
  a condition sees the step's env:
    - {run: 'echo "@@ ran"', if: env.OWN == 'yes', env: {OWN: "yes"}}
  a skipped step is in the steps context:
    - {id: skipped, run: 'echo "@@ ran"', if: "false"}
    - run: echo "@@ ${{ steps.skipped.outcome }} ${{ steps.SKIPPED.conclusion }} [${{ steps.later.outcome }}]"
  text around a condition makes it true:
    - {run: 'echo "@@ ran"', if: "${{ false }} && ${{ false }}"}
  the text false is true:
    - {run: 'echo "@@ ran"', if: env.OFF, env: {"OFF": "false"}}
  continue-on-error hides a failure from the job:
    - {id: soft, run: exit 1}
    - run: echo "@@ ${{ steps.soft.outcome }} ${{ steps.soft.conclusion }} ${{ job.status }}"
  continue-on-error sees the step's outputs:
    - {id: own, run: 'echo soft=true >> "$GITHUB_OUTPUT"; exit 1', continue-on-error: "${{ steps.own.outputs.soft == 'true' }}"}
  continue-on-error sees the step's variables:
    - {run: 'echo SOFT=true >> "$GITHUB_ENV"; exit 1', continue-on-error: "${{ env.SOFT == 'true' }}"}
  continue-on-error is not evaluated after a success:
    - {run: exit 0, continue-on-error: "${{ fromJSON('') }}"}
  a fault in the script's expression can be continued from:
    - run: echo "@@ ${{ fromJSON('') }}"
  a timeout that is no number sets no limit:
    - {run: 'echo "@@ ran"', timeout-minutes: "${{ env.LEVEL }}"}
    - {run: 'echo "@@ ran"', timeout-minutes: "${{ fromJSON(env.UNSET) }}"}
  a timeout of zero or less sets no limit:
    - {run: 'sleep 0.1; echo "@@ ran"', timeout-minutes: "${{ 0 }}"}
    - {run: 'sleep 0.1; echo "@@ ran"', timeout-minutes: "${{ -1 }}"}
  a fraction of a minute is a timeout:
    - {run: 'sleep 0.5; echo "@@ ran"', timeout-minutes: 0.001}
  a step's name can hold expressions:
    - {name: "@@ ${{ env.LEVEL }} ${{ steps.soft.outcome }} ${{ secrets.SECRET }}", run: ":"}
    - {name: "@@ one\ntwo", run: ":"}
  a job's outputs are text without secrets:
    - {id: exported, run: 'echo kept=1 >> "$GITHUB_OUTPUT"'}
differences:
  a fraction of a minute is a timeout: "It may be a fraction, so that a hung kernel"
