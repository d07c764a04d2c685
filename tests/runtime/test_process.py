"""Fork, exit and Ctrl-C, each in a process of its own."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

START = """
import os, signal, threading, time
from concurrent.futures import Future
import numpy as np
import atoll
from tests.runtime import graphs
from tests.runtime.fakes import Doubler, fake_net, held, number, until
"""


def output_of(script, start=START):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", start + textwrap.dedent(script)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_exit_cancels_what_is_unfinished():
    script = """
    net = fake_net(held(Doubler()))
    futures = [net.submit(number(1), timeout=1000) for _ in range(9)]
    futures.append(net.submit(number(1), after=Future()))
    real = atoll.compile(graphs.convolutions(8))
    for _ in range(20):
        real.submit(real.allocate("x"))
    for future in futures:
        future.add_done_callback(lambda future: print(future.cancelled()))
    """
    assert output_of(script) == ["True"] * 10


def test_a_forked_child_is_free_of_the_parents_requests():
    script = """
    real, x = atoll.compile(graphs.convolutions(2)), graphs.floats(1, 64, 64, 32)
    wanted = real.submit(x).result()[0]
    program = Doubler()
    net = fake_net(program, stateful=True, threads=1000, priority="high")
    net.run(number(5))
    program.gate.clear()
    stuck = net.submit(number(100), timeout=1000)
    until(stuck.running)
    if (child := os.fork()) == 0:
        program.gate = threading.Event()
        program.gate.set()
        same = np.array_equal(real.run(x)[0], wanted) and np.array_equal(real.submit(x).result()[0], wanted)
        late = net.submit(number(1), after=Future(), timeout=0.01).exception(100)
        print(same, type(late).__name__, net.submit(number(1)).result(100)[0][0], flush=True)
        os._exit(0)
    os.waitpid(child, 0)
    program.gate.set()
    print(stuck.result()[0][0])
    """
    assert output_of(script) == ["True", "DeadlineError", "6", "105"]


@pytest.mark.parametrize("paused", [False, True])
def test_ctrl_c_ends_a_run(paused):
    script = f"""
    b = atoll.Builder()
    x = b.input("x", (2000, 2000))
    for _ in range(100):
        x = b.matmul(x, x)
    net = atoll.compile(b.build(x))  # A run takes many seconds on any processor.
    if {paused}:
        other = fake_net(held(Doubler()), threads=1000).submit(number(1), priority="high")
        until(other.running)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    out = np.ones((2000, 2000), np.float32)
    try:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        net.run(net.allocate("x"), out=[out])
    except KeyboardInterrupt:
        print("interrupted", out[-1, -1])
    print(fake_net(Doubler()).run(number(2), priority="high")[0][0])
    """
    assert output_of(script) == ["interrupted", "1.0", "4"]


FORKING = """
def forked(work):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        work()
        os._exit(0)
    return os.waitpid(child, 0)[1]
"""


def test_a_child_forked_while_another_thread_compiles_can_compile():
    script = """
    small, large, stop = graphs.convolutions(1, 8), graphs.convolutions(2, 9), []
    atoll.compile(small, cache=False)
    def compiling():
        while not stop:
            atoll.compile(large, cache=False)
    (thread := threading.Thread(target=compiling)).start()
    print(*{time.sleep(n / 300) or forked(lambda: atoll.compile(small, cache=False)) for n in range(8)})
    stop.append(1)
    """
    assert output_of(FORKING + textwrap.dedent(script)) == ["0"]


@pytest.mark.parametrize("delay", [0.005, 0.05, 0.2])
def test_a_child_forked_while_another_thread_first_imports_can_import(delay):
    script = f"""
    def work():
        b = atoll.Builder()
        atoll.compile(b.build(b.relu(b.input("x", (4,)))), cache=False).submit([1, 2, 3, 4]).result()
    threading.Thread(target=work).start()
    time.sleep({delay})
    start = time.monotonic()
    print(forked(work), time.monotonic() - start < atoll.system.forks.IMPORT_PATIENCE)
    """
    start = "import os, signal, threading, time, atoll, logging\n"
    assert output_of(FORKING + textwrap.dedent(script), start) == ["0", "True"]


def test_generated_code_runs_where_memory_may_not_become_executable():
    script = """
    import ctypes
    if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE, as systemd's MemoryDenyWriteExecute sets it.
        raise SystemExit(print("unknown"))
    net = atoll.compile(graphs.convolutions(1), cache=False, threads=2)
    print(net.plan[0].device, net.run(net.allocate("x"))[0].any())
    """
    if (printed := output_of(script)) == ["unknown"]:
        pytest.skip("this needs Linux 6.3")
    assert printed == ["cpu", "False"]
