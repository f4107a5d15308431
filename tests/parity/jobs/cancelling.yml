# A job that is cancelled once the file that $CANCEL_ME names exists.
behaviours:
  a post step runs after a cancellation:
    - action: {runs: {using: node20, main: a.js, post: b.js}}
      files: {a.js: "", b.js: "console.log('@@ default')"}
    - action: {runs: {using: node20, main: a.js, post: b.js, post-if: success()}}
      files: {a.js: "", b.js: "console.log('@@ success')"}
  the running step gets SIGINT, and an action's clean-up runs:
    - action:
        runs:
          using: composite
          steps:
            - run: trap 'echo "@@ interrupted"; exit 1' INT; touch "$CANCEL_ME"; while :; do sleep 0.05 || :; done
              shell: sh
            - {run: 'echo "@@ default"', shell: sh}
            - {run: 'echo "@@ cancelled"', shell: sh, if: cancelled()}
            - {run: 'echo "@@ always"', shell: sh, if: always()}
  status functions after a cancellation:
    - {run: 'echo "@@ default"'}
    - {run: 'echo "@@ failure"', if: failure()}
    - {run: 'echo "@@ cancelled ${{ job.status }}"', if: cancelled()}
  an action that starts after a cancellation runs whole:
    - if: always()
      action:
        runs:
          using: composite
          steps: [{run: 'echo "@@ default"', shell: sh}, {run: 'echo "@@ cancelled"', shell: sh, if: cancelled()}]
  a failure after a cancellation:
    - {run: exit 1, if: always(), continue-on-error: false}
    - {run: 'echo "@@ ${{ job.status }}"', if: always()}
