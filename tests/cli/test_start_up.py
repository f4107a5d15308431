"""What `stoker run` loads before its first step, and that the short cuts of `fast_imports` change no result."""

import compileall
import os
import py_compile
import subprocess
import sys
from textwrap import dedent

HEAVY = """
    cryptography httpx jinja2 numpy pynvml regex rich ssl starlette typing_extensions uvicorn
    email http importlib.metadata importlib.resources tarfile xml zipfile
    stoker.bisection stoker.github stoker.items stoker.reports.readers stoker.server stoker.store.usage
    stoker.pools.base stoker.store.results.result_store stoker.verdicts.failures stoker.verdicts.logs
""".split()
ONLY_FOR_JOBS = ["ctypes", "stoker.containers", "stoker.sandbox", "stoker.supervisor", "stoker.worker"]


def python(program, **options):
    return subprocess.check_output([sys.executable, "-c", dedent(program)], text=True, **options)


def test_a_run_of_one_step_loads_nothing_heavy(box):
    box.steps("- run: 'true'")
    box.commit()
    program = """
        import os, sys
        from stoker.cli.main import main
        leave, engine = os._exit, os.getpid()
        def list_modules_and_leave(status):
            print("engine" if os.getpid() == engine else "job", status, *sys.modules, file=sys.stderr, flush=True)
            leave(status)
        os._exit, sys.argv = list_modules_and_leave, ["stoker", "run"]
        main()
    """
    lines = [line.split() for line in python(program, cwd=box.repo, env=box.env, stderr=subprocess.STDOUT).splitlines()]
    [engine] = [set(words) for words in lines if words[:2] == ["engine", "0"]]
    job = {name for words in lines if words[:1] == ["job"] for name in words}
    assert ("stoker.engine.engine" in engine, "stoker.worker.job" in job) == (True, True)
    assert engine & {*HEAVY, *ONLY_FOR_JOBS} == set()
    assert job & {*HEAVY, "asyncio", "click", "sqlite3", "yaml", "stoker.engine"} == set()


def test_what_is_put_off_works_when_it_is_needed():
    program = """
        import pickle, re, sys
        from stoker import fast_imports
        with fast_imports.lazy_patterns():
            fast_imports.import_asyncio()
            pattern = re.compile("a(b)", flags=re.I)
        print(pattern.sub(r"\\1", "AB"), re.findall(pattern, "ab"), pickle.loads(pickle.dumps(pattern)))
        assert type(re.compile("c")) is re.Pattern
        from asyncio import sslproto
        print("ssl" in sys.modules, type(sslproto._create_transport_context(False, "localhost")))
    """
    assert python(program).splitlines() == [
        "B ['b'] re.compile('a(b)', re.IGNORECASE)",
        "False <class 'ssl.SSLContext'>",
    ]


def test_cached_bytecode_is_used_only_while_its_source_is_unchanged(tmp_path):
    (source := tmp_path / "extra.py").write_text("VALUE = 1")
    compileall.compile_file(source, quiet=1, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    program = f"""
        import stoker.fast_imports
        stoker.fast_imports.find_modules_directly()
        stoker.__path__.insert(0, {str(tmp_path)!r})
        from stoker import extra
        print(extra.VALUE, type(extra.__loader__).__name__)
    """
    assert python(program) == "1 _LoadedBytecode\n"
    source.write_text("VALUE = 2")
    os.utime(source, (0, 0))
    assert python(program) == "2 SourceFileLoader\n"
