# Expressions, as the runner parses and evaluates them. One fault fails all the expressions of its step.
behaviours:
  JSON with single quotes:
    - evaluate:
        - "fromJSON('[''a'', ''b'']')"
        - "fromJSON('{''a'':''b\\''c''}')"
        - "fromJSON('''a\"b''')"
        - "fromJSON('\"a\\''b\"')"
  JSON with bare keys:
    - evaluate: ["fromJSON('{a:1}')", "fromJSON('{a_$1 :1, 1:2, é:3}')"]
    - evaluate: ["fromJSON('{a-b:1}')"]
    - evaluate: ["fromJSON('{a: b}')"]
  JSON with comments:
    - evaluate: ["fromJSON('[/*c*/1/*d*/,//e\n2]')", "fromJSON('{/*c*/\"a\":/*d*/1,/*e*/}')"]
    - evaluate: ["fromJSON('[1,#c\n2]')"]
    - evaluate: ["fromJSON('[1/*c')"]
  JSON with spare commas:
    - evaluate:
        - "fromJSON('[1,]')"
        - "fromJSON('{\"a\":1,}')"
        - "fromJSON('[1,,2]')"
        - "fromJSON('[,]')"
        - "fromJSON('{\"a\":,\"b\":1}')"
    - evaluate: ["fromJSON('{,}')"]
    - evaluate: ["fromJSON('{\"a\":1,,}')"]
  JSON with more after it:
    - evaluate:
        - "fromJSON('{\"a\":1} {\"a\":2}')"
        - "fromJSON('{\"a\":3}x')"
        - "fromJSON('1 2')"
        - "fromJSON('true,')"
        - "fromJSON('\"a\" x')"
        - "fromJSON('[1]]')"
    - evaluate: ["fromJSON('1x')"]
    - evaluate: ["fromJSON('truex')"]
  JSON numbers:
    - evaluate:
        - "fromJSON('0x1F')"
        - "fromJSON('010')"
        - "fromJSON('-010')"
        - "fromJSON('.5')"
        - "fromJSON('5.')"
        - "fromJSON('1E+3')"
        - "fromJSON('1.50')"
        - "fromJSON('1e999')"
        - "fromJSON('123456789012345678901234567890')"
    - evaluate: ["fromJSON('08')"]
    - evaluate: ["fromJSON('+1')"]
    - evaluate: ["fromJSON('1.2.3')"]
    - evaluate: ["fromJSON('-0x1')"]
  JSON words:
    - evaluate: ["fromJSON('NaN')", "fromJSON('-Infinity')", "fromJSON('[undefined]')"]
    - evaluate: ["fromJSON('True')"]
    - evaluate: ["fromJSON('abc')"]
    - evaluate: ["fromJSON(' ')"]
  JSON strings:
    - evaluate:
        - "fromJSON('\"a\nb\"')"
        - "fromJSON('\"\\u00e9\\ud83d\\ude00\\/\"')"
        - "fromJSON('\"\\ud83d\"')"
        - "fromJSON('\"2020-01-01T00:00:00Z\"')"
    - evaluate: ["fromJSON('\"a\\x\"')"]
    - evaluate: ["fromJSON('\"abc')"]
  JSON that is cut short:
    - evaluate: ["fromJSON('[')"]
    - evaluate: ["fromJSON('{\"a\":1')"]
    - evaluate: ["fromJSON('[1}')"]
    - evaluate: ["fromJSON('[1 2]')"]
    - evaluate: ["fromJSON('{\"a\":}')"]
  JSON with other spaces:
    - evaluate: ["fromJSON('[1,\u00a02]')"]
    - evaluate: ["fromJSON('\ufeff1')"]
  JSON keys that differ in case:
    - evaluate: ["fromJSON('{\"a\":1,\"A\":2,\"b\":3}')", "fromJSON('{a:1,A:2}')"]
  JSON that starts with a comment:
    - evaluate: ["fromJSON('/*c*/1')"]
  JSON with a constructor:
    - evaluate: ["fromJSON('new Date(1)')"]
  toJSON escapes:
    - evaluate: ["fromJSON('\"\\u2028\\u0085\\u007f\\u0001\\b<>\"')", "toJSON('a')", "toJSON(NaN)"]
  numbers as text:
    - evaluate: ["1e15", "1e14", "1e-5", "0.0001", "123456789012345678", "0xff", "0o17", "010", "1.", "+.1"]
  a hexadecimal number over 31 bits:
    - evaluate: ["0xFFFFFFFF"]
  negative zero:
    - evaluate: ["-0"]
  text as a number:
    - evaluate:
        - "'0x1f' == 31"
        - "'0XF' == 15"
        - "' 1e3 ' == 1000"
        - "'infinity' > 1"
        - "'1,000' == 1000"
        - "'' == 0"
        - "'0b1' == 1"
        - "NaN <= NaN"
  text without case:
    - evaluate: ["'a' < 'B'", "'_' < 'a'", "'ß' == 'SS'", "'ı' == 'I'", "'ſ' == 's'", "contains('aÉb', 'é')"]
  lists and objects equal only themselves:
    - evaluate: ["github == github", "fromJSON('[]') == fromJSON('[]')", "fromJSON('[]') == 0"]
  format:
    - evaluate: ["format('{0:}{00}{{}}', 1.50)", "format(1)", "format('{0}{1}', fromJSON('[]'), fromJSON('{}'))"]
    - evaluate: ["format('{0:x}', 1)"]
    - evaluate: ["format('{1}', 1)"]
    - evaluate: ["format('a}')"]
  join:
    - evaluate: ["join(fromJSON('[1,[2],{},null]'))", "join(fromJSON('[1,2]'), fromJSON('[]'))", "join(fromJSON('{}'))"]
  an argument that is not needed is not evaluated:
    - evaluate:
        - "format('{1}', fromJSON(''), 2)"
        - "join('a', fromJSON(''))"
        - "join(fromJSON('[1]'), fromJSON(''))"
        - "contains(fromJSON('[]'), fromJSON(''))"
        - "startsWith(github, fromJSON(''))"
        - "env.UNSET[fromJSON('')]"
        - "false && fromJSON('')"
  indexes and filters:
    - evaluate:
        - "fromJSON('[1,2]')['1']"
        - "fromJSON('[1,2]')[1.9]"
        - "fromJSON('[1,2]')[null]"
        - "fromJSON('[[1,2],[3]]').*.*"
        - "fromJSON('[{\"a\":null},{}]').*.a"
        - "'abc'[0]"
  names ignore case, and keywords do not:
    - evaluate: ["GITHUB.JOB", "FROMjson('1')"]
    - evaluate: ["TRUE"]
  invalid syntax:
    - evaluate: ["1 + 1"]
    - evaluate: ["1 = 1"]
    - evaluate: ["\"a\""]
    - evaluate: ["contains('a')"]
    - evaluate: ["()"]
differences:
  JSON that starts with a comment: "`fromJSON` of text that starts with a comment"
  JSON with a constructor: "`fromJSON` of `new Date(1)`"
  a hexadecimal number over 31 bits: "`0xFFFFFFFF` is -1"
  negative zero: "`-0` is printed with its sign"
