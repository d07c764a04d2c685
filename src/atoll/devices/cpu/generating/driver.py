"""The generated code that runs a program's table of calls, alone or with the pool's workers.

A program is a list of stages. The tasks of a stage are independent, and each is a list of calls. The caller's
thread gives every thread a share of a stage and works on its own. Whoever runs out takes from the end of
another's share, so a worker that is asleep or elsewhere holds nobody up, while in the usual case each thread
goes on with the rows that are already in its cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.cpu.running.interface import ADDRESSES, LINE, Board, Call, Frame, PoolWords, Worker
from atoll.devices.fusion.language import I32, I64, Pointer, Value, ir
from atoll.system.calls import MOST_CORES, SystemCalls

# A share is one word, so that one atomic swap claims a task: begun | threads << 48 | end << 24 | next.
_FIELD = Board.TASK_BITS
_MASK = (1 << _FIELD) - 1
_BEGUN = 1 << 62
_SPINS = 32  # Between looks at the clock.
_SPIN_IDLE = 100_000  # Nanoseconds that a worker waits for another run before it sleeps.
_SPIN_IN_RUN = 1_000_000
_PATIENCE = 200_000  # After this, the caller takes even the last task of a share.
# After so long, a spinning thread offers its core to others, who may keep it for milliseconds.
_WORKER_OFFERS_CORE, _CALLER_OFFERS_CORE = 30_000, 400_000
_OFFER_BITS = 17  # A run that offers its cores does so about every 2**17 nanoseconds.


def foreign(v: Vectors, pool: Pointer, name: str, *arguments: Value | Pointer | int) -> Value:
    return v.call(pool[ADDRESSES.index(name)], *arguments)


def _system(v: Vectors, pool: Pointer) -> SystemCalls:
    return SystemCalls(v, partial(foreign, v, pool))


def _now(v: Vectors, pool: Pointer) -> Value:
    return _system(v, pool).now()


class Driver:
    def __init__(self, module: ir.Module, target: type[Vectors]) -> None:
        self.perform, self.claim = target(module, "perform", 3), target(module, "claim", 3)
        self.work, self.post = target(module, "work", 1), target(module, "post", 4)
        self.attend, self.share = target(module, "attend", 1), target(module, "share", 4)
        self.pause, self.run = target(module, "pause", 2), target(module, "run", 1)
        self._perform(self.perform)
        self._claim(self.claim)
        self._work(self.work)
        self._post(self.post)
        self._attend(self.attend)
        self._pause(self.pause)
        self._share(self.share)
        self._run(self.run)

    def _perform(self, v: Vectors) -> None:
        """perform(frame, task, thread): make the calls of one task. Gives the last one's result."""
        frame, task, thread = v.parameters[0].pointer(), v.parameters[1], v.parameters[2]
        calls, tasks, times = frame[Frame.CALLS].pointer(), frame[Frame.TASKS].pointer(), frame[Frame.TIMES]
        scratch = frame[Frame.SCRATCH] + thread * frame[Frame.SCRATCH_BYTES]
        place, end, code = v.local(tasks[task]), tasks[task + 1], frame[Frame.CODE]

        result = v.local(0)

        def count(call: Pointer, sign: int) -> None:
            with v.when(times != 0):
                (times.pointer() + call[Call.LABEL]).update(
                    "add", _now(v, frame[Frame.POOL].pointer()) * sign
                )

        with v.forever() as leave:
            leave((place[0] >= end) | (frame[Frame.STOPPED] != 0))  # A stopped kernel leaves rubbish.
            call = calls + place[0]
            count(call, -1)
            result[0] = v.call(code + call[Call.KERNEL], call + Call.OPERANDS, frame + Frame.BASES, scratch)
            count(call, 1)
            place[0] += call[Call.WORDS]
        v.finish(result[0])

    @contextmanager
    def _offering_core(self, v: Vectors, frame: Pointer) -> Iterator[None]:
        """Around a task. A thread that has woken might otherwise wait milliseconds for the system's tick."""
        pool, control, began = frame[Frame.POOL].pointer(), frame[Frame.CONTROL], v.local(0)
        with v.when(control != 0), v.when(control.pointer()[3] != 0):
            began[0] = _now(v, pool)
        yield
        with v.when(began[0] != 0), v.when(_now(v, pool) >> _OFFER_BITS != began[0] >> _OFFER_BITS):
            _system(v, pool).offer_core()

    def _claim(self, v: Vectors) -> None:
        """claim(board, thread, eager): take a task and perform it. Gives whether there was one.

        A thread that has begun its share keeps the last task unless the taker is eager: its rows are in that
        thread's cache, and moving them costs more than the wait.
        """
        board, thread, eager = v.parameters[0].pointer(), v.parameters[1], v.parameters[2] != 0
        shares = (board + Board.SHARES).read()
        with v.each(0, shares) as distance:
            slot, own = board + Board.SLOTS + (thread + distance) % shares * LINE, distance == 0
            with v.forever() as leave:
                word = slot.read()
                first, end = word & _MASK, word >> _FIELD & _MASK
                kept = (word & _BEGUN != 0) & ~own & ~eager
                leave((first + kept.to(I64) >= end) | (thread >= (word & ~_BEGUN) >> 2 * _FIELD))
                with v.when(slot.swap(word, v.where(own, word + 1 | _BEGUN, word - (1 << _FIELD)))):
                    # The run cannot end until this task is done, so only now is its frame safe to read.
                    with self._offering_core(v, board[Board.FRAME].pointer()):
                        v.call(self.perform, board[Board.FRAME], v.where(own, first, end - 1), thread)
                        with v.when(thread != 0):
                            (board + Board.DONE).update("add", 1)
                    v.finish(1)
        v.finish(0)

    @contextmanager
    def _spinning(self, v: Vectors, pool: Pointer, state: Pointer, offers_after: int) -> Iterator[Value]:
        """One turn of a wait. Now and then the body runs, with the time waited. `state` starts as zeros."""
        v.relax()
        state[0] += 1
        with v.when(state[0] % _SPINS == 0):
            now = _now(v, pool)
            state[1] = v.where(state[0] == _SPINS, now, state[1])
            with v.when(now - state[1] > offers_after):
                _system(v, pool).offer_core()
            yield now - state[1]

    def _work(self, v: Vectors) -> None:
        """work(worker): a worker's whole life. It helps the most urgent run that wants it."""
        worker = v.parameters[0].pointer()
        pool, thread = worker[Worker.POOL].pointer(), worker[Worker.NUMBER]
        waiting, spins = v.local(0, 0), v.local(0)

        def sleep() -> None:
            (worker + Worker.STATE).update("xchg", Worker.ASLEEP)
            _system(v, pool).wait(worker + Worker.SEMAPHORE)
            (worker + Worker.STATE).update("xchg", Worker.AWAKE)
            waiting[0] = 0

        with v.forever():
            chosen = v.constant(0, I64)
            for rank in (2, 1, 0):
                board = pool + PoolWords.BOARDS + rank * Board.WORDS
                chosen = v.where((board + Board.THREADS).read() > thread, board.address(), chosen)
            worked = v.local(0)
            with v.when(chosen != 0):
                spins[0] = chosen.pointer()[Board.SPIN]
                worked[0] = v.call(self.claim, chosen, thread, 0)
            with v.when(worked[0] != 0):
                waiting[0] = 0
            with v.when((worked[0] == 0) & (spins[0] == 0)):
                sleep()
            with (
                v.when((worked[0] == 0) & (spins[0] != 0)),
                self._spinning(v, pool, waiting, _WORKER_OFFERS_CORE) as waited,
            ):
                limit = v.where(chosen != 0, v.value(_SPIN_IN_RUN), _SPIN_IDLE)
                with v.when(waited > limit):
                    sleep()
        v.finish()

    def _post(self, v: Vectors) -> None:
        """post(frame, board, shares, count): offer shares of tasks to as many threads as the run may use."""
        frame, board, shares = (parameter.pointer() for parameter in v.parameters[:3])
        pool, control, threads = (
            frame[Frame.POOL].pointer(),
            frame[Frame.CONTROL],
            v.local(frame[Frame.THREADS]),
        )
        with v.when(control != 0):
            cores = (control.pointer() + 2).read()
            threads[0] = v.where(cores > 0, v.minimum(cores, threads[0]), threads[0])
        for field, value in ((Board.SHARES, v.parameters[3]), (Board.THREADS, threads[0])):
            with v.when(board[field] != value):  # Spinning workers keep this line while it is not written.
                (board + field).update("xchg", value)
        with v.each(0, v.parameters[3]) as thread:
            (board + Board.SLOTS + thread * LINE).update("xchg", shares[thread] | threads[0] << 2 * _FIELD)
        core = _system(v, pool).current_core()
        with v.each(1, threads[0]) as thread:
            worker = pool + PoolWords.WORKERS + thread * Worker.WORDS
            state = (worker + Worker.STATE).read()
            self._keep_apart(v, pool, worker, core)
            with v.when(state != Worker.AWAKE), v.when((worker + Worker.STATE).swap(state, Worker.AWAKE)):
                with v.when(state == Worker.ASLEEP):
                    _system(v, pool).wake(worker + Worker.SEMAPHORE)
                with v.when(state == Worker.UNSTARTED):
                    worker[Worker.POOL], worker[Worker.NUMBER] = pool.address(), thread
                    _system(v, pool).make_semaphore(worker + Worker.SEMAPHORE)
                    # If the system has no thread to give, this share is always taken by the others.
                    _system(v, pool).start_thread(worker + Worker.THREAD, v.address_of(self.work), worker)
        v.finish()

    def _keep_apart(self, v: Vectors, pool: Pointer, worker: Pointer, core: Value) -> None:
        """Let a worker run anywhere that the caller may, except on the caller's present core.

        The system often wakes one on the other's core, and takes milliseconds to notice the idle one.
        """
        thread = (worker + Worker.THREAD).read()
        with v.when((core < MOST_CORES) & (thread != 0) & (worker[Worker.AVOIDS] != core + 1)):
            worker[Worker.AVOIDS] = core + 1
            _system(v, pool).keep_off(thread, core)

    @contextmanager
    def _when_due(self, v: Vectors, frame: Pointer) -> Iterator[None]:
        control = frame[Frame.CONTROL]
        with v.when(control != 0):
            due = _now(v, frame[Frame.POOL].pointer()) >= control.pointer().read()
            with v.when(due | (frame[Frame.STOPPED] != 0)):
                yield

    def _attend(self, v: Vectors) -> None:
        """attend(frame): call `Control.attend`. Gives whether it raised."""
        frame = v.parameters[0].pointer()
        pool, released = frame[Frame.POOL].pointer(), frame[Frame.KEEPS_GIL] == 0
        with v.when(frame[Frame.STOPPED] != 0):
            v.finish(1)
        with v.when(released):
            foreign(v, pool, "PyEval_RestoreThread", frame[Frame.THREAD_STATE])
        method = pool[ADDRESSES.index("attend")]
        result = foreign(v, pool, "PyObject_CallMethodObjArgs", frame[Frame.CONTROL_OBJECT], method, 0)
        foreign(v, pool, "Py_DecRef", result)
        with v.when(released):
            foreign(v, pool, "PyEval_SaveThread")
        with v.when(result == 0):
            (frame + Frame.STOPPED).update("xchg", 1)
        v.finish(frame[Frame.STOPPED])

    def _pause(self, v: Vectors) -> None:
        """pause(frame, scratch): attend from a kernel on the caller's thread. Gives whether to stop."""
        frame = v.parameters[0].pointer()
        with v.when(v.parameters[1] == frame[Frame.SCRATCH]), self._when_due(v, frame):
            board, threads = frame[Frame.BOARD], v.local(0)
            with v.when(board != 0):  # Workers begin no task of a run that is paused.
                threads[0] = (board.pointer() + Board.THREADS).update("xchg", 0)
            v.call(self.attend, frame)
            with v.when(board != 0):
                (board.pointer() + Board.THREADS).update("xchg", threads[0])
        v.finish((frame + Frame.STOPPED).read())

    def _share(self, v: Vectors) -> None:
        """share(frame, board, first, end): run a stage with the workers. Gives whether it was stopped."""
        frame, board = v.parameters[0].pointer(), v.parameters[1].pointer()
        first, count = v.parameters[2], v.parameters[3] - v.parameters[2]
        threads, shares = frame[Frame.THREADS], frame + Frame.SHARES
        with v.each(0, threads) as thread:
            start, end = (first + count * each / threads for each in (thread, thread + 1))
            shares[thread] = end << _FIELD | start
        # What the workers' count must come to. The caller's own tasks come off it, so that it stays theirs.
        goal, waiting, eager = v.local((board + Board.DONE).read() + count), v.local(0, 0), v.local(0)
        v.call(self.post, frame, board, shares, threads)
        stopped, busy = v.local(0), v.local(1)
        with v.forever() as leave:
            with v.when(stopped[0] == 0), self._when_due(v, frame):
                (board + Board.THREADS).update("xchg", 0)
                withdrawn = v.local(0)
                with v.each(0, threads) as thread:
                    word = (board + Board.SLOTS + thread * LINE).update("xchg", 0)
                    shares[thread] = word & (1 << 2 * _FIELD) - 1
                    withdrawn[0] += (word >> _FIELD & _MASK) - (word & _MASK)
                stopped[0], busy[0] = v.call(self.attend, frame), 1
                goal[0] -= withdrawn[0] * stopped[0]
                with v.when(stopped[0] == 0):
                    v.call(self.post, frame, board, shares, threads)
            with v.when((busy[0] | eager[0]) != 0):
                busy[0] = v.call(self.claim, board, 0, eager[0])
                goal[0] -= busy[0]
            with v.when(busy[0] == 0):
                leave((board + Board.DONE).read() == goal[0])
                with self._spinning(v, frame[Frame.POOL].pointer(), waiting, _CALLER_OFFERS_CORE) as waited:
                    eager[0] = (waited > _PATIENCE).to(I64)
        v.finish(stopped[0])

    def _run(self, v: Vectors) -> None:
        """run(frame): run every stage. Gives whether it was stopped."""
        frame = v.parameters[0].pointer()
        control, stages = frame[Frame.CONTROL], frame[Frame.STAGES].pointer()
        rank, owned = v.local(1), v.local(0)
        frame[Frame.PAUSE], frame[Frame.STOPPED], frame[Frame.BOARD] = v.address_of(self.pause), 0, 0
        with v.when(control != 0):
            rank[0] = v.minimum(v.maximum(control.pointer()[1], 0), 2)
        board = frame[Frame.POOL].pointer() + PoolWords.BOARDS + rank[0] * Board.WORDS

        def finish(stopped: Value | int) -> None:
            with v.when(owned[0] != 0):
                (board + Board.THREADS).update("xchg", 0)
                (board + Board.OWNED).update("xchg", 0)
            v.finish(stopped)

        place, jumps = v.local(0), v.local(0)
        loop_end, loop_began = v.local(-1), v.local(0)  # Of the outermost loop that has turned.
        with v.forever() as leave:
            stage, jumps[0] = place[0], 0
            leave(stage >= frame[Frame.STAGE_COUNT])
            first, end = stages[stage], stages[stage + 1]
            wanted = (end - first > 1) & (frame[Frame.THREADS] > 1)
            # While another run of this priority has the workers, this one goes on alone.
            with v.when(wanted & (owned[0] == 0)), v.when((board + Board.OWNED).swap(0, 1)):
                owned[0], board[Board.FRAME], board[Board.SPIN] = 1, frame.address(), frame[Frame.SPIN]
                frame[Frame.BOARD] = board.address()
            shared = wanted & (owned[0] != 0)
            with v.when(shared), v.when(v.call(self.share, frame, board, first, end) != 0):
                finish(1)
            with v.when(~shared), v.each(first, end) as task:
                with self._when_due(v, frame), v.when(v.call(self.attend, frame) != 0):
                    finish(1)
                with self._offering_core(v, frame):
                    jumps[0] = v.call(self.perform, frame, task, 0)
            place[0] = v.where(jumps[0] != 0, frame[Frame.JUMPS].pointer()[stage], stage + 1)
            with v.when((place[0] <= stage) & (jumps[0] != Call.COUNTED)):
                now = _now(v, frame[Frame.POOL].pointer())
                with v.when(stage > loop_end[0]):
                    loop_end[0], loop_began[0] = stage, now
                with v.when(now - loop_began[0] > frame[Frame.LOOP_NANOSECONDS]):
                    frame[Frame.FAULT] = Frame.TIMED_OUT
                leave(frame[Frame.FAULT] != 0)
        finish(frame[Frame.STOPPED])


def truth(result: Value) -> Value:
    """A C function's `int`, of which only the low half of the word is defined."""
    return result.to(I32) != 0
