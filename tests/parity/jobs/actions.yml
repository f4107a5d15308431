# Composite and JavaScript actions.
job:
  env: {LEVEL: job}
behaviours:
  inputs of a composite action are text:
    - with: {number: 1.0, truth: false, Empty: ""}
      action:
        inputs: {number: {}, truth: {}, empty: {default: unused}, absent: {required: true}, given: {default: 0x10}}
        runs: {using: composite, steps: [{run: 'echo "@@ $I" | tr -d "\n"; echo', shell: sh, env: {I: "${{ toJSON(inputs) }}"}}]}
  an input that is not declared is passed on:
    - with: {extra: 1}
      action: {runs: {using: composite, steps: [{run: 'echo "@@ ${{ inputs.EXTRA }} [$INPUT_EXTRA]"', shell: sh}]}}
  an input's default can be an expression:
    - action:
        inputs: {a: {default: "${{ github.job }} ${{ runner.os }} ${{ job.status }} ${{ hashFiles('none') }}"}}
        runs: {using: composite, steps: [{run: 'echo "@@ ${{ inputs.a }}"', shell: sh}]}
  an input cannot be a list:
    - {with: {a: "${{ fromJSON('[]') }}"}, action: {runs: {using: composite, steps: []}}}
  outputs come from the action's own steps:
    - {id: outer, run: 'echo a=outer >> "$GITHUB_OUTPUT"'}
    - action:
        outputs: {a: {value: "${{ steps.inner.outputs.a }}"}, b: {value: "${{ steps.outer.outputs.a }}"}, c: {value: 1.0}, d: {}}
        runs: {using: composite, steps: [{id: inner, run: 'echo a=inner >> "$GITHUB_OUTPUT"', shell: sh}]}
  outputs are set after a failure:
    - action:
        outputs: {a: {value: "${{ steps.inner.outcome }} ${{ env.LEVEL }}"}}
        runs: {using: composite, steps: [{id: inner, run: exit 1, shell: sh}]}
  an output sees variables that the action has set:
    - action:
        outputs: {a: {value: "${{ env.JUST_SET }}"}}
        runs: {using: composite, steps: [{run: 'echo JUST_SET=1 >> "$GITHUB_ENV"', shell: sh}]}
  an output cannot be a list:
    - action: {outputs: {a: {value: "${{ fromJSON('[]') }}"}}, runs: {using: composite, steps: []}}
  a failure skips the action's later steps:
    - action:
        runs:
          using: composite
          steps:
            - {run: exit 1, shell: sh}
            - {run: 'echo "@@ default"', shell: sh}
            - {run: 'echo "@@ failure ${{ github.action_status }} ${{ job.status }}"', shell: sh, if: failure()}
  a step of an action can continue on error:
    - action:
        runs:
          using: composite
          steps:
            - {id: soft, run: exit 1, shell: sh, continue-on-error: "${{ inputs.none == null }}"}
            - {run: 'echo "@@ ${{ steps.soft.outcome }} ${{ steps.soft.conclusion }}"', shell: sh}
  a fault in a condition ends the action:
    - action:
        runs:
          using: composite
          steps: [{run: ":", shell: sh, if: "fromJSON('')"}, {run: 'echo "@@ ran"', shell: sh, if: always()}]
  a fault in the env of an action's step:
    - action:
        runs:
          using: composite
          steps:
            - {run: 'echo "@@ ran without its env"', shell: sh, env: {A: "${{ fromJSON('') }}"}}
  an action's later steps can follow a fault in env:
    - action:
        runs:
          using: composite
          steps:
            - {run: ":", shell: sh, env: {A: "${{ fromJSON('') }}"}}
            - {run: 'echo "@@ ran"', shell: sh, if: always()}
  the caller's env outranks what the action sets:
    - env: {GIVEN: caller}
      action:
        runs:
          using: composite
          steps:
            - {run: 'printf "%s\n" GIVEN=action SET=action >> "$GITHUB_ENV"', shell: sh}
            - {run: 'echo "@@ $GIVEN $SET $OWN"', shell: sh, env: {OWN: "${{ env.GIVEN }}"}}
    - run: echo "@@ $GIVEN $SET"
  an action's shell can be an expression, or empty:
    - with: {shell: sh}
      action:
        runs:
          using: composite
          steps:
            - {run: 'echo "@@ ${BASH_VERSION:+bash}"', shell: "${{ inputs.shell }}"}
            - {run: 'echo "@@ ${BASH_VERSION:+bash} $-"', shell: ""}
  the path of a local action:
    - action: {runs: {using: composite, steps: [{run: 'echo "@@ ${GITHUB_ACTION_PATH#"$PWD"} ${{ github.action }}"', shell: sh}]}}
    - run: echo "@@ [${GITHUB_ACTION_PATH-unset}]"
  the path of an action from a repository:
    - remote-action:
        runs: {using: composite, steps: [{run: 'echo "@@ ${GITHUB_ACTION_PATH#"${RUNNER_TEMP%/*}"}"', shell: sh}]}
  an action's ref is not in its scripts:
    - remote-action:
        runs:
          using: composite
          steps:
            - run: echo "@@ [${{ github.action_ref }}] [$GITHUB_ACTION_REF] [$GITHUB_ACTION_REPOSITORY] $IN_ENV"
              shell: sh
              env: {IN_ENV: "${{ github.action_repository }}@${{ github.action_ref }}"}
              if: github.action_ref == 'main'
  the inputs of an inner action see that action's ref:
    - remote-action:
        runs:
          using: composite
          steps:
            - with: {ref: "${{ github.action_ref }}", path: "${{ github.action_path != '' }}"}
              action: {runs: {using: composite, steps: [{run: 'echo "@@ [${{ inputs.ref }}] ${{ inputs.path }}"', shell: sh}]}}
  an input's default sees the action's ref:
    - remote-action:
        inputs: {ref: {default: "${{ github.action_ref }}"}}
        outputs: {ref: {value: "${{ inputs.ref }} ${{ github.action_ref }} [${{ github.action_path != '' }}]"}}
        runs: {using: composite, steps: [{run: ":", shell: sh}]}
  an action's ref does not reach the next step:
    - {remote-action: {runs: {using: composite, steps: []}}}
    - {run: 'echo "@@ [$REF]"', env: {REF: "${{ github.action_ref }}"}}
  an inner action has its own inputs and path:
    - with: {a: outer, b: outer}
      env: {DEEP: caller}
      action:
        outputs: {a: {value: "${{ steps.inner.outputs.a }}"}}
        runs:
          using: composite
          steps:
            - id: inner
              with: {a: "${{ inputs.a }}+"}
              action:
                outputs: {a: {value: "${{ inputs.a }} [${{ inputs.b }}]"}}
                runs: {using: composite, steps: [{run: 'echo "@@ $DEEP ${GITHUB_ACTION_PATH##*/} $GITHUB_ACTION"', shell: sh}]}
            - {run: 'echo "@@ ${GITHUB_ACTION_PATH##*/} ${{ inputs.a }}"', shell: sh}
  the caller's command files can be passed to an action:
    - with: {env: "${{ github.env }}", output: "${{ github.output }}"}
      action:
        runs: {using: composite, steps: [{run: 'echo PASSED=1 | tee -a "${{ inputs.env }}" >> "${{ inputs.output }}"', shell: sh}]}
    - run: echo "@@ $PASSED"
  a condition that is only text is read as an expression:
    - action: {runs: {using: composite, steps: [{run: 'echo "@@ ran"', shell: sh, if: "${{ 'false' }}"}]}}
  an action can be written by an earlier step:
    - run: |
        mkdir made; echo 'runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}' > made/action.yaml
    - uses: ./made/
    - uses: .//made
  a missing local action fails its step:
    - uses: ./missing
  inputs of a JavaScript action are variables:
    - with: {two words: " a ", with-dash: "b\nc"}
      action: {inputs: {absent: {}, Given: {default: d}}, runs: {using: node20, main: a.js}}
      files:
        a.js: console.log('@@', JSON.stringify(Object.entries(process.env).filter(([n]) => n.startsWith('INPUT_')).sort()))
  an input outranks a variable of its name:
    - env: {INPUT_A: env, INPUT_B: env}
      action: {inputs: {a: {}}, runs: {using: node20, main: a.js}}
      files: {a.js: "console.log('@@', [process.env.INPUT_A, process.env.INPUT_B].join())"}
  a JavaScript action runs in the workspace:
    - remote-action: {runs: {using: node20, main: ./lib/../a.js}}
      files:
        lib/file: ""
        a.js: |
          const env = process.env;
          console.log('@@', process.cwd() == env.GITHUB_WORKSPACE, env.GITHUB_ACTION_REF, env.GITHUB_ACTION_REPOSITORY,
            env.GITHUB_ACTION_PATH, !!env.ACTIONS_RUNTIME_TOKEN, process.argv.length, process.version.split('.')[0]);
  an older action runs on a newer Node:
    - action: {runs: {using: node12, main: a.js}}
      files: {a.js: "console.log('@@', process.version.split('.')[0])"}
  NODE_ICU_DATA is kept from an action:
    - {env: {NODE_ICU_DATA: /missing}, action: {runs: {using: node20, main: a.js}}, files: {a.js: "console.log('@@', process.env.NODE_ICU_DATA)"}}
  a JavaScript action sets any output, and fails by its status:
    - action: {outputs: {a: {value: unused}}, runs: {using: node20, main: a.js}}
      files: {a.js: "require('fs').appendFileSync(process.env.GITHUB_OUTPUT, 'b=1'); process.exitCode = 2"}
  a missing script fails the step:
    - action: {runs: {using: node20, main: a.js}}
  state passes from pre to main to post:
    - name: "@@ staged"
      with: {a: "${{ env.LATER }}"}
      remote-action: {runs: {using: node20, pre: a.js, main: a.js, post: a.js}}
      files:
        a.js: |
          const {STATE_n = '', INPUT_A, GITHUB_STATE} = process.env;
          console.log(`@@ [${STATE_n}] [${INPUT_A}]`);
          require('fs').appendFileSync(GITHUB_STATE, `n=${STATE_n}+`);
    - run: echo LATER=set >> "$GITHUB_ENV"
  pre and post run although the step is skipped:
    - if: "false"
      remote-action: {runs: {using: node20, pre: a.js, main: b.js, post: c.js}}
      files: {a.js: "console.log('@@ pre')", b.js: "console.log('@@ main')", c.js: "console.log('@@ post')"}
  a skipped step has no post:
    - {if: "false", action: {runs: {using: node20, main: a.js, post: a.js}}, files: {a.js: "console.log('@@ ran')"}}
  pre has a condition:
    - remote-action: {runs: {using: node20, pre: a.js, main: b.js, pre-if: "runner.os == 'Windows'"}}
      files: {a.js: "console.log('@@ pre')", b.js: "console.log('@@ main')"}
  a local action has no pre:
    - action: {runs: {using: node20, pre: a.js, main: b.js}}
      files: {a.js: "console.log('@@ pre')", b.js: "console.log('@@ main')"}
  post steps run in reverse, also after a failure:
    - {action: {runs: {using: node20, main: a.js, post: b.js}}, files: {a.js: "process.exit(1)", b.js: "console.log('@@ first')"}}
    - {action: {runs: {using: node20, main: a.js, post: b.js}}, files: {a.js: "", b.js: "console.log('@@ second')"}}
  a post step continues on error as its step does:
    - {name: "@@ soft", action: {runs: {using: node20, main: a.js, post: b.js}}, files: {a.js: "", b.js: "process.exit(1)"}}
  a post step is registered before the inputs are evaluated:
    - with: {a: "${{ fromJSON(env.READY) }}"}
      action: {runs: {using: node20, main: a.js, post: a.js}}
      files: {a.js: "console.log('@@', process.env.INPUT_A)"}
    - run: echo READY=1 >> "$GITHUB_ENV"
  a post condition sees the step's env and later steps:
    - env: {OWN: "yes"}
      action: {runs: {using: node20, main: a.js, post: b.js, post-if: "env.OWN && steps.after.outcome == 'success' && vars.VARIABLE"}}
      files: {a.js: "", b.js: "console.log('@@ ran')"}
    - {id: after, run: ":"}
  stages of the actions inside a composite action:
    - with: {a: outer}
      env: {OWN: caller}
      remote-action:
        runs:
          using: composite
          steps:
            - {id: first, run: 'echo a=1 >> "$GITHUB_OUTPUT"', shell: sh}
            - with: {a: "${{ inputs.a }} ${{ steps.first.outputs.a }}"}
              remote-action: {runs: {using: node20, pre: a.js, main: a.js, post: a.js}}
              files:
                a.js: |
                  const {STATE_n = '', INPUT_A, OWN, GITHUB_STATE, GITHUB_ACTION_PATH} = process.env;
                  console.log(`@@ [${STATE_n}] [${INPUT_A}] ${OWN} ${!!GITHUB_ACTION_PATH}`);
                  require('fs').appendFileSync(GITHUB_STATE, `n=${STATE_n}+`);
            - {action: {runs: {using: node20, main: a.js, post: b.js}}, files: {a.js: "", b.js: "console.log('@@ second')"}}
  a post step two actions deep gets its own inputs:
    - with: {a: outer}
      action:
        runs:
          using: composite
          steps:
            - with: {a: "${{ inputs.a }} middle"}
              action:
                runs:
                  using: composite
                  steps:
                    - with: {a: "${{ inputs.a }} inner"}
                      action: {runs: {using: node20, main: a.js, post: a.js}}
                      files: {a.js: "console.log('@@', process.env.INPUT_A)"}
differences:
  a fault in the env of an action's step: "A step of a composite action runs although its `env` has a fault"
  an action's ref does not reach the next step: "`github.action_ref` in a step's `env` and `if` is that of the step before"
  a post step two actions deep gets its own inputs: "A `post` stage two composite actions deep gets the outer action's inputs"
