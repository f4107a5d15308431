# What follows a failure, and a job's defaults. Steps with `continue-on-error: false` fail the job.
workflow:
  defaults: {run: {shell: bash, working-directory: missing}}
job:
  env: {FOLDER: folder}
  defaults: {run: {working-directory: "${{ env.FOLDER }}"}}
  outputs: {after: "${{ steps.failing.outputs.written }} ${{ job.status }}"}
files:
  folder/file: text
behaviours:
  a job's defaults replace the workflow's:
    - run: false | true; echo "@@ ${PWD##*/}"
  a step's working directory is not relative to the default:
    - {run: 'echo "@@ ${PWD#"$GITHUB_WORKSPACE"}"', working-directory: .}
  an empty working directory is the workspace:
    - {run: 'echo "@@ ${PWD#"$GITHUB_WORKSPACE"}"', working-directory: "${{ env.UNSET }}"}
  defaults do not reach a composite action:
    - action: {runs: {using: composite, steps: [{run: 'echo "@@ ${PWD#"$GITHUB_WORKSPACE"}"', shell: sh}]}}
  post steps ask about the job:
    - action: {runs: {using: node20, main: a.js, post: b.js, post-if: success()}}
      files: {a.js: "", b.js: "console.log('@@ success')"}
    - action: {runs: {using: node20, main: a.js, post: b.js, post-if: failure()}}
      files: {a.js: "", b.js: "console.log('@@ failure')"}
    - action: {runs: {using: node20, main: a.js, post: b.js}}
      files: {a.js: "", b.js: "console.log('@@ default')"}
  a post condition does not imply success:
    - action: {runs: {using: node20, main: a.js, post: b.js, post-if: "env.FOLDER == 'folder'"}}
      files: {a.js: "", b.js: "console.log('@@ ran')"}
  a post condition in a composite action asks about the job:
    - action:
        runs:
          using: composite
          steps:
            - action: {runs: {using: node20, main: a.js, post: b.js, post-if: success()}}
              files: {a.js: "", b.js: "console.log('@@ success')"}
            - action: {runs: {using: node20, main: a.js, post: b.js, post-if: failure()}}
              files: {a.js: "", b.js: "console.log('@@ failure')"}
  a failed step keeps what it wrote:
    - id: failing
      run: echo written=1 >> "$GITHUB_OUTPUT"; echo WRITTEN=2 >> "$GITHUB_ENV"; exit 1
      continue-on-error: false
    - {run: 'echo "@@ $WRITTEN"', if: always()}
  a condition implies success:
    - {run: 'echo "@@ ran"'}
    - {run: 'echo "@@ ran"', if: "true"}
  status functions after a failure:
    - {run: 'echo "@@ failure ${{ job.status }}"', if: failure()}
    - {run: 'echo "@@ not cancelled"', if: "!cancelled()"}
    - {run: 'echo "@@ not success"', if: "!success()"}
    - {run: 'echo "@@ cancelled"', if: cancelled()}
  a status function's name in text does not count:
    - {run: 'echo "@@ ran"', if: "contains('always()', 'always')"}
  a composite action starts with a status of its own:
    - if: always()
      action:
        runs:
          using: composite
          steps:
            - {run: 'echo "@@ ran ${{ job.status }} ${{ github.action_status }}"', shell: sh}
            - {run: 'echo "@@ failure"', shell: sh, if: failure()}
  a fault in a condition cannot be continued from:
    - {run: 'echo "@@ ran"', if: "always() && fromJSON('')"}
  a fault in env fails even a step that would be skipped:
    - {run: 'echo "@@ ran"', if: "false", env: {A: "${{ fromJSON('') }}"}}
  a value of env cannot be a list:
    - {run: 'echo "@@ ran"', if: always(), env: {LIST: "${{ fromJSON('[1]') }}"}}
  env as one expression must be a mapping:
    - {run: 'echo "@@ ran"', if: always(), env: "${{ env.FOLDER }}"}
  env as one expression cannot be null:
    - {run: 'echo "@@ ran"', if: always(), env: "${{ env.UNSET }}"}
  continue-on-error must be a boolean:
    - {run: exit 1, if: always(), continue-on-error: "${{ format('true') }}"}
    - {run: exit 1, if: always(), continue-on-error: "${{ 1 }}"}
