"""Runs blocking code in deterministic simulated time, with one greenlet for each thread.

A thread runs until it sleeps or waits. It may also be preempted where it takes a lock or an item of a queue.
"""

import heapq
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from queue import Empty
from types import SimpleNamespace

from greenlet import GreenletExit, getcurrent, greenlet

_PREEMPTION_PROBABILITY = 0.01


@dataclass(eq=False)
class Process:
    """The owner of a set of threads. They never run again once `is_running` is false."""

    host: str
    is_running: bool = True
    exit_callbacks: list = field(default_factory=list)  # they close its sockets, which a hang leaves open

    def exit(self):
        self.is_running = False
        while self.exit_callbacks:
            self.exit_callbacks.pop()()


class Scheduler:
    def __init__(self, rng):
        self.now = 0.0
        self._rng = rng
        self._main = getcurrent()
        self._threads = []
        self._timers = []
        self._sequence_numbers = count()  # timers that are due at the same time fire in creation order
        self._is_closed = False

    def get_current_process(self):
        return getcurrent().process

    def spawn_thread(self, process, target):
        """Start `target`. An exception that it raises propagates from `run_next_timer`."""
        thread = greenlet(target, self._main)
        thread.process = process
        thread.resume_count = 0
        self._threads.append(thread)
        self.schedule_resume(thread, 0.0)

    def schedule_resume(self, thread, delay_s):
        """Resume `thread` after `delay_s`, unless another timer has resumed it by then."""
        self.call_later(delay_s, self._resume_thread, thread, thread.resume_count)

    def call_later(self, delay_s, callback, *arguments):
        """Call `callback`, which must not block, outside of any thread."""
        heapq.heappush(self._timers, (self.now + delay_s, next(self._sequence_numbers), callback, arguments))

    def require_invariant(self, condition, message):
        """Like `assert`, in a thread whose exceptions the code under test catches."""
        if not (condition or self._is_closed):
            self._main.throw(AssertionError(message))

    def maybe_preempt(self):
        if self._rng.random() < _PREEMPTION_PROBABILITY:
            is_long = self._rng.random() < 0.05
            self.sleep(self._rng.uniform(0, 0.2) if is_long else self._rng.expovariate(100))

    def suspend_thread(self, timeout_s=None):
        """Block the current thread until it is resumed, or for at most `timeout_s`."""
        if self._is_closed:
            raise GreenletExit
        if timeout_s is not None:
            self.schedule_resume(getcurrent(), timeout_s)
        self._main.switch()

    def sleep(self, duration_s):
        self.suspend_thread(duration_s)

    def run_next_timer(self):
        self.now, _, callback, arguments = heapq.heappop(self._timers)
        callback(*arguments)

    def _resume_thread(self, thread, resume_count):
        if thread.resume_count == resume_count and thread.process.is_running:
            thread.resume_count += 1
            thread.switch()

    def close(self):
        """Unwind all threads, because the garbage collector cannot free a suspended greenlet's cycles."""
        self._is_closed = True
        for thread in self._threads:
            thread.throw()

    def create_time_module(self):
        def get_time():
            return self.now

        return SimpleNamespace(
            sleep=self.sleep,
            time=get_time,
            monotonic=get_time,
            perf_counter=get_time,
            monotonic_ns=lambda: round(self.now * 1e9),
        )

    def create_threading_module(self):
        def create_thread(*, target, name, daemon):
            return SimpleNamespace(start=partial(self.spawn_thread, self.get_current_process(), target))

        return SimpleNamespace(
            Thread=create_thread,
            Lock=partial(RLock, self),
            RLock=partial(RLock, self),
            Condition=partial(Condition, self),
            Event=partial(Event, self),
        )


class WaitQueue:
    """The threads that wait for a predicate. Whoever may have made one true calls `notify_all`."""

    def __init__(self, scheduler):
        self._scheduler = scheduler
        self._predicates = {}  # by thread

    def wait_for(self, predicate, timeout_s=None):
        """Return False if `predicate`, which must not block, is still false after `timeout_s`."""
        scheduler = self._scheduler
        thread = getcurrent()
        deadline = None if timeout_s is None else scheduler.now + timeout_s
        while not predicate():
            if deadline is not None and scheduler.now >= deadline - 1e-9:
                return False
            self._predicates[thread] = predicate
            scheduler.suspend_thread(None if deadline is None else deadline - scheduler.now)
            self._predicates.pop(thread, None)
        return True

    def notify_all(self):
        if not self._predicates:
            return
        for thread in [thread for thread, predicate in self._predicates.items() if predicate()]:
            del self._predicates[thread]
            self._scheduler.schedule_resume(thread, 0.0)


class RLock:
    def __init__(self, scheduler):
        self._scheduler = scheduler
        self._waiters = WaitQueue(scheduler)
        self._owner = None
        self._depth = 0

    def __enter__(self):
        self._acquire(1)

    def __exit__(self, *_):
        self._release(1)

    def _acquire(self, depth):
        self._scheduler.maybe_preempt()
        thread = getcurrent()
        if self._depth and self._owner is not thread:
            self._waiters.wait_for(lambda: not self._depth)
        self._owner = thread
        self._depth += depth

    def _release(self, depth):
        self._depth -= depth
        if not self._depth:
            self._waiters.notify_all()


class Condition(RLock):
    """Like `threading.Condition`, it checks a predicate only when notified, so a lost wakeup shows."""

    def __init__(self, scheduler):
        super().__init__(scheduler)
        self._notifications = WaitQueue(scheduler)
        self._notification_count = 0

    def notify_all(self):
        self._notification_count += 1
        self._notifications.notify_all()

    def wait_for(self, predicate, timeout_s):
        deadline = self._scheduler.now + timeout_s
        while not predicate():
            if not self._wait(deadline - self._scheduler.now):
                return predicate()
        return True

    def _wait(self, timeout_s):
        depth = self._depth
        previous_count = self._notification_count
        self._release(depth)
        is_notified = self._notifications.wait_for(
            lambda: self._notification_count > previous_count, timeout_s
        )
        self._acquire(depth)
        return is_notified


class Event:
    def __init__(self, scheduler):
        self._waiters = WaitQueue(scheduler)
        self._is_set = False

    def set(self):
        self._is_set = True
        self._waiters.notify_all()

    def wait(self, timeout_s=None):
        return self._waiters.wait_for(lambda: self._is_set, timeout_s)


class SimpleQueue:
    def __init__(self, scheduler):
        self._scheduler = scheduler
        self._waiters = WaitQueue(scheduler)
        self._items = []

    def empty(self):
        return not self._items

    def put(self, item):
        self._items.append(item)
        self._waiters.notify_all()

    def get(self, timeout=None):
        if not self._waiters.wait_for(lambda: self._items, timeout):
            raise Empty
        self._scheduler.maybe_preempt()
        return self._items.pop(0)
