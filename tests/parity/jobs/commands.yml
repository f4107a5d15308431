# Command files, workflow commands, masking and problem matchers.
files:
  warning.json: '{"problemMatcher": [{"owner": "soft", "severity": "warning", "pattern": [{"regexp": "soft: (.*)$", "message": 1}]}]}'
  looping.json: >-
    {"problemMatcher": [{"owner": "loop", "pattern": [{"regexp": "^in (\\S+)$", "file": 1},
    {"regexp": "^(.*) at (\\d+)$", "message": 1, "line": 2, "loop": true}]}]}
  lenient.json: "// A comment.\n{problemMatcher: [{'Owner': 'lenient', pattern: [{regexp: '(lenient)$', message: 1,},],},]}"
  named.json: '{"problemMatcher": [{"owner": "named", "pattern": [{"regexp": "(?<tool>\\w+) says (\\w+)$", "message": 1}]}]}'
  no-message.json: '{"problemMatcher": [{"owner": "bad", "pattern": [{"regexp": "x"}]}]}'
  no-group.json: '{"problemMatcher": [{"owner": "bad", "pattern": [{"regexp": "x", "message": 1}]}]}'
  none.json: '{"problemMatcher": []}'
behaviours:
  GITHUB_ENV reaches later steps only:
    - run: echo "A=1" >> "$GITHUB_ENV"; echo "@@ [$A]"
    - run: echo "@@ $A ${{ env.A }}"
  a step's env outranks GITHUB_ENV:
    - {run: 'echo "@@ $A"', env: {A: own}}
  a value is taken as it is written:
    - run: printf '%s\n' 'a= x = y ' 'b="q"' 'c=' ' d =1' 'e=a<<b' 'f=%0A\n' >> "$GITHUB_OUTPUT"
  the last value wins, in any case of an output's name:
    - run: printf '%s\n' Name=1 NAME=2 >> "$GITHUB_OUTPUT"
  variables that differ in case are two:
    - run: printf '%s\n' Mixed=1 MIXED=2 >> "$GITHUB_ENV"
    - run: echo "@@ $Mixed $MIXED"
  a value of several lines:
    - run: printf '%s\n' 'a<<END' one '' ' END' 'b=2' END 'c<<E=F' E=F 'd<<X' '' '' X >> "$GITHUB_OUTPUT"
  a delimiter is not trimmed or unquoted:
    - run: printf '%s\n' 'a<< END' one END >> "$GITHUB_OUTPUT"
    - run: printf '%s\n' "a<<'END'" one END >> "$GITHUB_OUTPUT"
  a value that is never closed fails the step:
    - run: printf 'before=1\na<<END\noneEND\n' >> "$GITHUB_OUTPUT"
  a line that is no assignment fails the step:
    - run: printf '%s\n' before=1 words after=2 >> "$GITHUB_OUTPUT"
    - run: echo " " >> "$GITHUB_OUTPUT"
    - run: echo "# note" >> "$GITHUB_ENV"
  an output needs a name:
    - run: echo "=1" >> "$GITHUB_OUTPUT"
    - run: printf '%s\n' '<<E' E >> "$GITHUB_OUTPUT"
  a variable needs a name:
    - run: printf '%s\n' =1 AFTER=2 >> "$GITHUB_ENV"
    - run: echo "@@ $AFTER"
  a carriage return stays in a value:
    - run: printf 'a=1\r\nb<<E\r\nx\r\nE\r\n' >> "$GITHUB_OUTPUT"
  a command file can have a byte-order mark and invalid bytes:
    - run: printf '\357\273\277a=1\377\nb=2' >> "$GITHUB_OUTPUT"
  a command file can be removed or replaced:
    - run: rm "$GITHUB_ENV"; echo a=1 > new; mv new "$GITHUB_OUTPUT"
  each step has new command files:
    - run: echo "EARLIER=$GITHUB_OUTPUT" >> "$GITHUB_ENV"; echo a=1 >> "$GITHUB_OUTPUT"
    - run: echo "@@ $(wc -c < "$GITHUB_OUTPUT") $(cat "$EARLIER")"; echo late=1 >> "$EARLIER"
  NODE_OPTIONS cannot be set:
    - run: printf '%s\n' node_options=x OTHER=y >> "$GITHUB_ENV"
    - run: echo "@@ [$node_options] $OTHER"
  GITHUB_ENV cannot change the runner's variables:
    - run: echo GITHUB_JOB=mine >> "$GITHUB_ENV"
    - run: echo "@@ $GITHUB_JOB ${{ env.GITHUB_JOB }}"
  GITHUB_PATH takes lines of any ending:
    - run: printf '/one\r\n\n/two\r/thr\fee' >> "$GITHUB_PATH"
    - run: echo "@@ $(echo "$PATH" | grep -o '/thr.*/one:' | tr '\f' '~')"
  PATH can be set through GITHUB_ENV:
    - run: echo "PATH=$PATH:/last" >> "$GITHUB_ENV"
    - run: |
        echo "@@ ${PATH##*:} $(echo "$PATH" | grep -o /one: | wc -l)"
  a script's state goes nowhere:
    - run: echo a=1 >> "$GITHUB_STATE"
    - run: echo "@@ [$STATE_a]"
  a summary that is too large fails nothing:
    - run: head -c 1100000 /dev/zero | tr '\0' a >> "$GITHUB_STEP_SUMMARY"
  annotations fail nothing:
    - run: echo "::error::@@ e"; echo "::warning title=t,file=f::@@ w"; echo "::notice::@@ n"
  a command can be indented and in any case:
    - run: echo "   ::WARNING::@@ w"
  a command can follow a byte-order mark or another kind of space:
    - run: printf '\357\273\277::set-output name=a::1\n\f\302\240::set-output name=b::2\n'
  a command file's path can be put in env:
    - {run: 'echo text >> "$FILE"', env: {FILE: "${{ github.step_summary }}"}}
  a command must start its line:
    - run: echo "@@ ::set-output name=a::1"
  commands work on standard error:
    - run: echo "::set-output name=a::1" >&2
  a carriage return ends a line:
    - run: printf 'progress\r::set-output name=a::1\r\n'
  escapes in a command:
    - run: echo '::set-output name=a%3Ab%2Cc::1%0A2%0D%25%3A%250A%0a::3'
  properties of a command:
    - run: echo '::set-output  other=1,,NAME=a=b ::1'; echo '::set-output name==c::2'; echo '::set-output x=1, name=d::3'
  the old form of a command works anywhere in a line:
    - run: |
        echo 'text ##[set-output name=a%3Bb;x=1;]1%5D%0A'; echo '::other::##[set-output name=c]2'
  an unknown command is text:
    - run: echo "::unknown::"; echo "::set-output name=a:1"; printf '::set-output\tname=b::1'
  set-output needs a name:
    - run: echo "::set-output::1"
  the output file outranks set-output:
    - run: echo a=file >> "$GITHUB_OUTPUT"; echo "::set-output name=a::command"
  set-env and add-path are off:
    - run: echo "::set-env name=OLD::1"
    - run: echo "::add-path::/old"
  set-env and add-path can be turned on:
    - {run: 'echo "::set-env name=OLD::1"; echo "::add-path::/old"', env: {ACTIONS_ALLOW_UNSECURE_COMMANDS: " True"}}
    - run: echo "@@ $OLD $(echo "$PATH" | grep -c /old:)"
  add-path needs a folder:
    - {run: 'echo "::add-path::"', env: {ACTIONS_ALLOW_UNSECURE_COMMANDS: true}}
  commands can be stopped and resumed:
    - run: |
        printf '%s\n' ::stop-commands::wait '::set-output name=a::1' ::WAIT:: '::set-output name=b::2'
  stopped commands resume with the next step:
    - run: echo ::stop-commands::wait
    - run: echo '::set-output name=a::1'
  a long token for stopping commands is masked:
    - run: |
        printf '%s\n' ::stop-commands::a-long-token ::a-long-token:: '@@ a-long-token'
  a token for stopping commands cannot be a command:
    - run: printf '%s\n' ::stop-commands::warning
  such a token can be allowed:
    - run: printf '%s\n' ::stop-commands::pause-logging '::set-output name=a::1'
      env: {ACTIONS_ALLOW_UNSECURE_STOPCOMMAND_TOKENS: true}
  echo takes on or off:
    - run: |
        echo "::echo:: ON"; echo "::echo::off"
    - run: echo "::echo::maybe"
  groups are marked in the log:
    - run: echo "::group::@@ title"; echo "::endgroup::@@ dropped"
  debug messages are hidden:
    - run: echo "::debug::@@ hidden"
  a secret is masked:
    - {run: 'echo "@@ a${S}b"; echo "::warning::@@ $S"', env: {S: "${{ secrets.SECRET }}"}}
  a secret is masked in JSON:
    - {run: 'echo "@@ $S"', env: {S: "${{ toJSON(secrets.SECRET) }}"}}
  add-mask hides a value from then on:
    - run: echo "::add-mask::swordfish"; echo "@@ swordfish Swordfish"
    - run: echo "@@ swordfishswordfish"
  a masked value is hidden in other encodings:
    - run: |
        echo '::add-mask::p@ss w/rd&1'
        echo '@@ p%40ss%20w%2Frd%261 p@ss w/rd&amp;1'
        printf 'p@ss w/rd&1' | base64 | sed 's/^/@@ /'
  each line of a masked value is hidden:
    - run: echo "::add-mask::first-line%0A  second-line  "; echo "@@ second-line, first-line"
  masks that overlap become one:
    - run: echo "::add-mask::uvwxy"; echo "::add-mask::wxyz9"; echo "@@ uvwxyz9."
  an empty mask hides nothing:
    - run: |
        echo "::add-mask:: "; echo "@@ a b"
  a masked value still reaches later steps:
    - {id: masked, run: 'echo "::add-mask::marlin"; echo "a=marlin" >> "$GITHUB_OUTPUT"'}
    - run: echo "@@ $(printf ${{ steps.masked.outputs.a }} | wc -c)"
  a matcher marks lines and fails nothing:
    - run: echo "::add-matcher::warning.json"
    - run: echo "@@ soft:"" text"
  a matcher ignores colours:
    - run: printf '@@ \033[31msoft\033[0m:'' text\n' > coloured; cat coloured
  a matcher can be removed by its owner:
    - run: echo "::remove-matcher owner=SOFT::"; echo "@@ soft:"" text"
  a matcher can be removed by its file:
    - run: echo "::add-matcher::$PWD/warning.json"; echo "::remove-matcher::warning.json"; echo "@@ soft:"" text"
  a matcher can span lines and loop:
    - run: printf '%s\n' ::add-matcher::looping.json 'in file' '@@ at 1' '@@ at 2' '@@ end' '@@ at 3'
  a matcher's file is read leniently:
    - run: echo "::add-matcher::lenient.json"; echo "@@ len""ient"
  a matcher can have named groups:
    - run: echo "::add-matcher::named.json"; echo "@@ tool sa""ys word"
  an invalid matcher fails the step:
    - run: echo "::add-matcher::no-message.json"
    - run: echo "::add-matcher::no-group.json"
    - run: echo "::add-matcher::missing.json"
  a matcher command with nothing to do fails nothing:
    - run: echo "::add-matcher::"; echo "::add-matcher::none.json"; echo "::remove-matcher::"
differences:
  a matcher ignores colours: "A problem matcher sees colour codes"
