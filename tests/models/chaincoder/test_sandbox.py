import gzip
import json
import random
import socket
import time
from pathlib import Path

import pytest

from rayjobs.models.chaincoder import judge
from rayjobs.models.chaincoder.judge import Grade
from rayjobs.models.chaincoder.readers import problem_of
from rayjobs.models.chaincoder.sandbox import sandboxed, unavailable
from rayjobs.models.chaincoder.settings import Limits
from rayjobs.models.chaincoder.syntax import parse, to_pairs, to_source
from rayjobs.models.chaincoder.vocabulary import Vocabulary

pytestmark = pytest.mark.skipif(bool(unavailable()), reason=str(unavailable()))
LIMITS = Limits(seconds=10, memory_mib=128, processes=4, output_kib=64)


def run(source, given="", limits=LIMITS):
    with sandboxed(source, limits) as program:
        return program(given)


@pytest.mark.parametrize(
    "source",
    [
        "print(int(input()) + 1)",
        "import os\nprint(int(os.read(0, os.fstat(0).st_size)) + 1, ' ')",
        "if __name__ == '__main__':\n    print(int(open(0).read()) + 1)\n    exit()",
        "import threading\nthreading.Thread(target=lambda: print(int(input()) + 1)).start()",
        "import atexit, decimal, random\natexit.register(print, 42)",
    ],
)
def test_the_usual_ways_to_read_and_print_work(source):
    assert run(source, "41\n").passes("42\r\n")


@pytest.mark.parametrize("ending", ["sys.stderr.write('x')", "sys.exit(1)", "1 / 0"])
def test_the_right_output_with_an_error_fails(ending):
    outcome = run(f"import sys\nprint(1)\n{ending}")
    assert outcome == ("error", "1\n")
    assert not outcome.passes("1")


@pytest.mark.parametrize("body", ["pass", "__import__('time').sleep(9)"])
def test_a_program_that_never_ends_is_stopped(body):
    start = time.monotonic()
    outcome = run(f"print(1, flush=True)\nwhile True: {body}", limits=LIMITS.model_copy(update={"seconds": 0.3}))
    assert outcome.status == "time" and not outcome.passes("1")
    assert time.monotonic() - start < 8


def test_a_program_that_allocates_without_end_is_stopped():
    assert run("a = []\nwhile True: a.append(bytearray(1 << 20))").status == "memory"


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_program_that_prints_without_end_is_stopped(stream):
    outcome = run(f"import sys\nwhile True:\n    try: print('x' * 99, file=sys.{stream})\n    except OSError: pass")
    assert outcome.status == "output" and len(outcome.output) <= 64 << 10


@pytest.mark.parametrize(
    "start", ["os.fork() or (time.sleep(5), os._exit(0))", "threading.Thread(target=time.sleep, args=[5]).start()"]
)
def test_processes_are_limited_and_do_not_outlive_their_run(start):
    source = f"import os, threading, time\nfor n in range(20):\n    try: {start}\n    except Exception: break\n"
    with sandboxed(source + "print(n, flush=True)\nos._exit(0)", LIMITS) as program:
        first, second = (int(program("").output) for _ in range(2))
    assert 0 < first == second < LIMITS.processes


def test_files_and_the_environment_are_out_of_sight(tmp_path, monkeypatch):
    file = tmp_path / "answer.txt"
    file.write_text("42")
    monkeypatch.setenv("ANSWER", "42")
    for source in (f"print(open({str(file)!r}).read())", "import os\nprint(os.environ['ANSWER'])"):
        assert judge.grade(source, [("", "42")], [], LIMITS) == Grade.PARSES
    paths = [str(tmp_path), __file__, pytest.__file__]
    assert run(f"import os\nprint(any(map(os.path.exists, {paths})))").passes("False")
    assert run(f"open({str(file)!r}, 'w').write('changed')").status == run("open('new', 'w')").status == "error"
    assert file.read_text() == "42"


def test_a_loopback_server_is_out_of_reach():
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"import socket\nsocket.create_connection({server.getsockname()}, 2)\nprint('in')"
        assert judge.grade(source, [("", "in")], [], LIMITS) == Grade.PARSES
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
        socket.create_connection(server.getsockname()).close()  # it does answer from outside


def test_grades_and_the_choice_by_shown_examples():
    shown, hidden = [("2", "4"), ("0", "0")], [("3", "6")]
    crash, wrong, lucky, right = (
        "print(4 // int(input()))",
        "print(4)",
        "print(int(input())**2)",
        "print(2*int(input()))",
    )
    grades = judge.grade_all([crash, right, wrong, wrong, wrong, lucky, lucky], shown, hidden, LIMITS, threads=2)
    assert grades == {crash: Grade.PARSES, wrong: Grade.RUNS, lucky: Grade.PASSES_SHOWN, right: Grade.PASSES_ALL}
    assert judge.submitted(grades, 1) == [lucky]
    assert judge.submitted(grades, 3) == [lucky, right]


def test_more_examples_are_right_keep_their_shape_and_balance_the_answers():
    source = "n = int(input())\nprint('YES' if sum(map(int, input().split())) % 3 == 0 else 'NO')"
    known = [("2\n1 90\n", "NO\n"), ("3\n5 8 40\n", "NO\n"), ("2\n7 7\n", "NO\n")]
    found = judge.more_examples([source], known, 5, LIMITS, random.Random(0))
    for given, wanted in found:
        count, *numbers = map(int, given.split())
        assert count == len(numbers) and (wanted == "YES\n") == (sum(numbers) % 3 == 0)
    assert sorted(wanted for _, wanted in known + found) == ["NO\n"] * 4 + ["YES\n"] * 4
    assert not judge.more_examples([source, "print(0)"], known, 1, LIMITS, random.Random(0))


def test_decoded_contest_solutions_pass_their_examples():
    if not (file := Path(__file__).parents[3] / "../shared/data/codecontests/problems.jsonl.gz").exists():
        pytest.skip("needs CodeContests in ../shared/data")
    vocabulary, passing = Vocabulary(), 0
    with gzip.open(file) as lines:
        for line in list(lines)[::8]:
            problem = problem_of(json.loads(line))
            source, examples = problem.solutions[0], problem.examples[:2]
            if judge.passes(source, examples, Limits()):
                passing += 1
                decoded = to_source(vocabulary.decode(vocabulary.encode(to_pairs(parse(source)))))
                assert judge.passes(decoded, examples, Limits())
    assert passing >= 4
