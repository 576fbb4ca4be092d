"""A report to a controller that does not answer."""

import multiprocessing
import os
import signal
import threading
import time

from harness import DEADLINE_S, forked

from everstep.recovery.assignment import Assignment, Member
from everstep.recovery.protocol import Tick
from everstep.recovery.store_address import StoreAddress
from everstep.recovery.store_client import Reporter
from everstep.recovery.store_server import create_listener, serve_store


def report_to_frozen_store(secret_file):
    listener = create_listener()
    store_address = StoreAddress()
    store_address.set(listener.getsockname())

    def serve():
        _store = serve_store(listener, 60)
        time.sleep(DEADLINE_S)

    server = multiprocessing.get_context("fork").Process(target=serve)
    server.start()
    try:
        assignment = Assignment(Member(0, 0), False, (1,), 1, 1, secret_file=secret_file)
        reporter = Reporter(assignment, "test", 0, 20, store_address)
        reporter.reconnect()
        os.kill(server.pid, signal.SIGSTOP)
        os.waitpid(server.pid, os.WUNTRACED)
        sender = threading.Thread(target=reporter.send, args=(Tick(),))
        sender.start()
        sender.join(0.5)
        assert sender.is_alive()  # it is blocked, but has released the GIL
        os.kill(server.pid, signal.SIGCONT)
        sender.join()
    finally:
        server.kill()


def test_report_to_unresponsive_controller_blocks_no_other_thread(tmp_path):
    (tmp_path / "secret").write_bytes(b"secret")
    assert forked(report_to_frozen_store, str(tmp_path / "secret")) == 0
