# What the runner accepts in an action.yml. `stoker check` must report exactly the files that it refuses.
behaviours:
  unknown keys at the top and in an input:
    - action: '{author: a, other: [1], inputs: {a: {type: boolean, required: maybe, description: [1]}}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
  a file without runs:
    - action: 'name: a'
    - action: ''
    - action: '[1]'
  a name that is no text:
    - action: '{name: [a], runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
  an empty name and description:
    - action: '{name: , description: , runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
  an expression in the name or the description:
    - action: '{name: "${{ github.job }}", runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
    - action: '{description: "a ${{ 1 }}", runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
  an expression under an unknown key:
    - action: '{branding: {icon: "${{ github.job }}"}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
  an expression in the description of an input or an output:
    - action: '{inputs: {a: {description: "Pass ${{ github.token }}"}}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
    - action: '{outputs: {a: {description: "${{ steps.a }}"}}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
  an expression that is only text:
    - action: '{description: "${{ ''a'' }}", runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
  an expression that is text among other text:
    - action: '{description: "a ${{ ''b'' }} c", runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
  an expression that is never closed:
    - action: '{description: "${{ a", runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
  inputs or outputs with nothing in them:
    - action: '{inputs: , runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
    - action: '{outputs: , runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
    - action: '{inputs: {}, outputs: {}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
  an input that is no mapping:
    - action: '{inputs: {a: }, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
    - action: '{inputs: {a: text}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
  a default that is empty or a list:
    - action: '{inputs: {a: {default: }}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
    - action: '{inputs: {a: {default: [1]}}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
  contexts that a default lacks:
    - action: '{inputs: {a: {default: "${{ env.A }}"}}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
    - action: '{inputs: {a: {default: "${{ inputs.b }}"}}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
    - action: '{inputs: {a: {default: "${{ steps.a }}"}}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
    - action: '{inputs: {a: {default: "${{ secrets.A }}"}}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
    - action: '{inputs: {a: {default: "${{ vars.A }}"}}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
    - action: '{inputs: {a: {default: "${{ needs.a }}"}}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
  contexts that a default has:
    - action: '{inputs: {a: {default: "${{ matrix.a || strategy.a || github.token }}"}}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
  a deprecation message that is no text:
    - action: '{inputs: {a: {deprecationMessage: true}}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
  the key default in another case:
    - action: '{inputs: {a: {Default: given}}, runs: {using: composite, steps: [{run: "echo @@ ${{ inputs.a }}", shell: sh}]}}'
  other keys in another case:
    - action: '{Runs: {using: composite, steps: []}}'
    - action: 'runs: {using: composite, steps: [{Run: echo @@ ran, shell: sh}]}'
  an unknown key in an output:
    - action: '{outputs: {a: {value: b, required: true}}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
  contexts that an output lacks:
    - action: '{outputs: {a: {value: "${{ hashFiles(''a'') }}"}}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
    - action: '{outputs: {a: {value: "${{ vars.A }}"}}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
    - action: '{outputs: {a: {value: "${{ success() }}"}}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
  a key that is given twice:
    - action: '{name: a, name: b, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
    - action: '{inputs: {a: {}, A: {}}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
  anchors:
    - action: '{name: &a text, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
    - action: '{inputs: {a: &a {}, b: *a}, runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}}'
  a second document:
    - action: "runs: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}\n---\nname: a\n"
  a byte-order mark and Windows line ends:
    - action: "\ufeffname: a\r\nruns: {using: composite, steps: [{run: echo @@ ran, shell: sh}]}\r\n"
  using in another case:
    - action: 'runs: {using: Composite, steps: [{run: echo @@ ran, shell: sh}]}'
    - action: 'runs: {using: NODE20, main: a.js}'
      files: {a.js: "console.log('@@ ran')"}
  an unknown or missing using:
    - action: 'runs: {using: node18, main: a.js}'
      files: {a.js: "console.log('@@ ran')"}
    - action: 'runs: {steps: []}'
  keys of another kind of action:
    - action: 'runs: {using: composite, steps: [], post: a.js}'
      files: {a.js: "console.log('@@ ran')"}
    - action: 'runs: {using: node20, main: a.js, env: {A: 1}}'
      files: {a.js: "console.log('@@ ran')"}
    - action: 'runs: {using: node20, steps: []}'
  an expression in main:
    - action: 'runs: {using: node20, main: "${{ inputs.a }}"}'
  braces around a post condition:
    - action: 'runs: {using: node20, main: a.js, post: a.js, post-if: "${{ success() }}"}'
      files: {a.js: "console.log('@@ ran')"}
  a post condition that is a boolean:
    - action: 'runs: {using: node20, main: a.js, post: a.js, post-if: false}'
      files: {a.js: "console.log('@@ ran')"}
  a faulty condition for a stage that is not there:
    - action: 'runs: {using: node20, main: a.js, pre-if: "a b", post-if: secrets.A}'
      files: {a.js: "console.log('@@ ran')"}
  a composite action without steps:
    - action: 'runs: {using: composite}'
    - action: 'runs: {using: composite, steps: }'
    - action: 'runs: {using: composite, steps: []}'
  a script without a shell:
    - action: 'runs: {using: composite, steps: [{run: echo @@ ran}]}'
  an empty script:
    - action: 'runs: {using: composite, steps: [{run: , shell: sh}]}'
  a step with both run and uses, or neither:
    - action: 'runs: {using: composite, steps: [{run: echo @@ ran, shell: sh, uses: ./a}]}'
    - action: 'runs: {using: composite, steps: [{name: a}]}'
  keys that a script lacks:
    - action: 'runs: {using: composite, steps: [{run: echo @@ ran, shell: sh, timeout-minutes: 1}]}'
    - action: 'runs: {using: composite, steps: [{run: echo @@ ran, shell: sh, with: {a: 1}}]}'
    - action: 'runs: {using: composite, steps: [{run: echo @@ ran, shell: sh, description: a}]}'
  keys that a uses step lacks:
    - action: 'runs: {using: composite, steps: [{uses: ./a, shell: sh, if: false}]}'
  an empty env or condition:
    - action: 'runs: {using: composite, steps: [{run: echo @@ ran, shell: sh, env: }]}'
    - action: 'runs: {using: composite, steps: [{run: echo @@ ran, shell: sh, if: }]}'
  continue-on-error as text:
    - action: 'runs: {using: composite, steps: [{run: echo @@ ran, shell: sh, continue-on-error: "true"}]}'
  contexts that a step lacks:
    - action: 'runs: {using: composite, steps: [{run: echo @@ ran, shell: sh, name: "${{ secrets.A }}"}]}'
    - action: 'runs: {using: composite, steps: [{run: echo @@ ran, shell: sh, name: "${{ vars.A }}"}]}'
    - action: 'runs: {using: composite, steps: [{run: echo @@ ran, shell: sh, name: "${{ needs.a }}"}]}'
    - action: 'runs: {using: composite, steps: [{run: echo @@ ran, shell: sh, name: "${{ always() }}"}]}'
  contexts that a condition has only without braces:
    - action: 'runs: {using: composite, steps: [{run: echo @@ ran, shell: sh, if: "vars.VARIABLE && !needs.a"}]}'
    - action: 'runs: {using: composite, steps: [{run: echo @@ ran, shell: sh, if: "${{ vars.VARIABLE }}"}]}'
  a condition cannot read secrets:
    - action: 'runs: {using: composite, steps: [{run: echo @@ ran, shell: sh, if: secrets.A}]}'
  a fault in a step that is skipped:
    - action: 'runs: {using: composite, steps: [{run: "${{ a b }}", shell: sh, if: false}]}'
  an invalid id:
    - action: 'runs: {using: composite, steps: [{run: echo @@ ran, shell: sh, id: a.b}]}'
    - action: 'runs: {using: composite, steps: [{run: echo @@ ran, shell: sh, id: 1a}]}'
    - action: 'runs: {using: composite, steps: [{run: echo @@ ran, shell: sh, id: __a}]}'
  an id that is used twice:
    - action: 'runs: {using: composite, steps: [{id: a, run: ":", shell: sh}, {id: A, run: ":", shell: sh}]}'
  an invalid uses:
    - action: 'runs: {using: composite, steps: [{uses: a/b, if: false}]}'
    - action: 'runs: {using: composite, steps: [{uses: a@v1, if: false}]}'
    - action: 'runs: {using: composite, steps: [{uses: ../a, if: false}]}'
    - action: 'runs: {using: composite, steps: [{uses: "${{ inputs.a }}", if: false}]}'
  contexts that a Docker action lacks:
    - action: 'runs: {using: docker, image: "docker://a", args: ["${{ env.A }}"]}'
    - action: 'runs: {using: docker, image: "${{ inputs.a }}"}'
  a control character in a script or a comment:
    - action: "# \a\nruns: {using: composite, steps: [{run: 'echo \"@@ \e[1m\"', shell: sh}]}"
  a condition that starts with an exclamation mark needs quotes:
    - action: "runs:\n  using: composite\n  steps:\n    - run: echo @@ ran\n      shell: sh\n      if: ! cancelled()\n"
  a post condition can read secrets:
    - action: 'runs: {using: node20, main: a.js, post: a.js, post-if: secrets.SECRET}'
      files: {a.js: "console.log('@@ ran')"}
