# `hashFiles`.
files:
  a.txt: a
  B.txt: b
  .hidden/c.txt: c
  src/d.txt: d
  src/deep/e.lock: e
  src-2/f.txt: f
  "odd/[x].txt": g
  "odd/{a,b}.txt": h
behaviours:
  links are made for what follows:
    - run: |
        mkdir links broken; ln -s ../a.txt links/file; ln -s ../src links/folder; ln -s nowhere broken/link
        echo outside > "$RUNNER_TEMP/outside"; ln -s "$RUNNER_TEMP/outside" links/outside
  one file: [{run: "echo @@ ${{ hashFiles('a.txt') }} ${{ hashFiles('./a.txt') }}"}]
  no match is empty: [{run: "echo @@ ${{ hashFiles('missing') }} ${{ hashFiles('') }} ${{ hashFiles('A.TXT') }}"}]
  files are hashed in the order of their names: [{run: "echo @@ ${{ hashFiles('*.txt') }}"}]
  patterns are searched in their own order: [{run: "echo @@ ${{ hashFiles('a.txt', 'B.txt') }} ${{ hashFiles('B.txt', 'a.txt') }}"}]
  a file counts once: [{run: "echo @@ ${{ hashFiles('src/d.txt', 'src/*.txt', 'src/d.txt') }}"}]
  a folder means its files: [{run: "echo @@ ${{ hashFiles('src') }} ${{ hashFiles('src/') }} ${{ hashFiles('src*') }}"}]
  two stars cross folders and hidden names: [{run: "echo @@ ${{ hashFiles('**/*.txt') }} ${{ hashFiles('src/**.lock') }}"}]
  a later pattern can exclude: [{run: "echo @@ ${{ hashFiles('src', '!**/*.lock') }} ${{ hashFiles('!**/*.lock', 'src') }}"}]
  two exclamation marks include: [{run: "echo @@ ${{ hashFiles('!!a.txt') }}"}]
  classes and question marks: [{run: "echo @@ ${{ hashFiles('[a-c].tx?') }} ${{ hashFiles('[!a].txt') }} ${{ hashFiles('odd/[[]x].txt') }}"}]
  braces and groups are plain text: [{run: "echo @@ ${{ hashFiles('odd/{a,b}.txt') }} - ${{ hashFiles('{a,B}.txt', '@(a|B).txt') }}"}]
  one argument can have several lines:
    - {run: "echo @@ ${{ hashFiles(env.LINES) }}", env: {LINES: "# note\n a.txt \r\n\nsrc/d.txt"}}
  a pattern can be absolute: [{run: "echo @@ ${{ hashFiles(format('{0}/a.txt', github.workspace)) }} - ${{ hashFiles('/a.txt') }}"}]
  files outside the workspace are left out: [{run: "echo @@ ${{ hashFiles(format('{0}/outside', runner.temp)) }}"}]
  two dots are refused:
    - run: echo @@ ${{ hashFiles('src/../a.txt') }}
    - run: echo @@ ${{ hashFiles('../*/a.txt') }}
  one dot is refused after the start:
    - run: echo @@ ${{ hashFiles('src/./d.txt') }}
  a link to a file is read: [{run: "echo @@ ${{ hashFiles('links/file') }} ${{ hashFiles('links/outside') }}"}]
  a link to a folder is not entered: [{run: "echo @@ ${{ hashFiles('links/**') }} - ${{ hashFiles('links/folder') }} - ${{ hashFiles('links/folder/*') }}"}]
  a path can lead through a link: [{run: "echo @@ ${{ hashFiles('links/folder/d.txt') }} ${{ hashFiles('links/folder/deep/*') }}"}]
  links can be followed: [{run: "echo @@ ${{ hashFiles('--follow-symbolic-links', 'links') }}"}]
  a broken link is refused:
    - run: echo @@ ${{ hashFiles('broken/*') }}
    - run: echo @@ ${{ hashFiles('--follow-symbolic-links', 'broken/*') }}
  an unknown option is refused: [{run: "echo @@ ${{ hashFiles('--other', 'a.txt') }}"}]
  hashFiles works in a condition: [{run: "echo @@ ran", if: "hashFiles('a.txt') != ''"}]
