"""Faults that a process injects into itself, so that they occur at an exact point of the protocol.

To add a kind, list it in `assignment.ReplicaKind` and handle it in `FaultInjector._inject`. To add a phase,
list it in `assignment.RankPhase` and call `maybe_inject` there.
"""

import ctypes
import math
import os
import secrets
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
import psutil
from torch import Tensor

from everstep.checkpoint.tensor_utils import view_bytes
from everstep.recovery import store_keys
from everstep.recovery.assignment import Assignment, Fault, Member, Phase
from everstep.recovery.protocol import FaultRequest, Injected
from everstep.recovery.rank_status import RankStatus
from everstep.recovery.store_client import Reporter

_GRADIENT_KINDS = ("nan", "corrupt")
_SO_ATTACH_FILTER = 26
_DROP_EVERY_PACKET = struct.pack("HBBI", 0x06, 0, 0, 0)  # the BPF program "return 0"


class FaultInjector:
    """Injects the faults of one rank or, if `member` is None, of the checkpoint writer."""

    def __init__(
        self,
        assignment: Assignment,
        reporter: Reporter | None,
        member: Member | None,
        rank: int = 0,
        status: RankStatus | None = None,
    ) -> None:
        self._assignment = assignment
        self._reporter = reporter
        self._member = member
        self._status = status or RankStatus()  # through which the agent requests a fault
        self._scripted = {
            str(index): fault
            for index, fault in enumerate(assignment.faults)
            if (fault.replica, fault.rank) == (member.replica if member else None, rank)
        }
        self._armed = dict(self._scripted)
        self._slowdown: tuple[Fault, float] | None = None  # the fault, and when it ends

    def __bool__(self) -> bool:
        return bool(self._armed or self._slowdown)

    def maybe_inject(self, phase: Phase, step: int) -> None:
        """Inject the faults that are due in `phase` of `step`. Any thread may call this."""
        status = self._status
        if not (self or status.has_fault_request):
            return
        # On a GPU, the backward pass runs on another thread while the main thread waits for it.
        is_main_thread = threading.current_thread() is threading.main_thread() or phase == "backward"
        if is_main_thread and status.has_fault_request:
            request = msgspec.json.decode(status.fault_request, type=FaultRequest)
            self._armed[request.id] = request.fault
            status.has_fault_request = False
        phases = (phase, "any") if is_main_thread else (phase,)
        while fault := self._claim_due_fault(
            step, lambda fault: fault.phase in phases and fault.kind not in _GRADIENT_KINDS
        ):
            self._inject(fault)
        if self._slowdown:
            slow_fault, ends_at = self._slowdown
            if time.monotonic() < ends_at and slow_fault.phase.replace("any", "forward") == phase:
                time.sleep(slow_fault.delay_s)

    def maybe_corrupt_gradient(self, gradient: Tensor, step: int, *, is_audited: bool) -> None:
        """Apply a due gradient fault. `corrupt` waits for an audited gradient, so the run is unharmed."""
        kinds = _GRADIENT_KINDS if is_audited else ("nan",)
        if gradient.numel() and (fault := self._claim_due_fault(step, lambda fault: fault.kind in kinds)):
            first_element = gradient[(0,) * gradient.dim()]
            if fault.kind == "nan":
                first_element.fill_(math.nan)
            else:
                view_bytes(first_element)[:1].bitwise_xor_(1)

    def _claim_due_fault(self, step: int, is_due: Callable[[Fault], bool]) -> Fault | None:
        """Disarm, report and return the next due fault, if there is one."""
        if not self._reporter:
            return None
        for fault_id, fault in list(self._armed.items()):
            # `pop` is atomic, so only one thread gets the fault.
            if step >= fault.step and is_due(fault) and self._armed.pop(fault_id, None) is not None:
                claim = secrets.token_bytes(8) if fault_id in self._scripted else b""
                self._reporter.send(Injected(fault_id, fault, step, self._member, claim=claim))
                if not claim:
                    return fault
                # An earlier incarnation may have fired it. The controller replies with the first claim.
                key = store_keys.get_fired_key(fault_id)
                if self._reporter.wait_for_reply(key, self._assignment.timeout_s) == claim:
                    return fault
        return None

    def _inject(self, fault: Fault) -> None:
        """Inject `fault`. The controller handles the kinds that target a host or a service."""
        match fault.kind:
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "kill_torchrun":
                os.kill(os.getppid(), signal.SIGKILL)
                self._hang()
            case "hang":
                self._hang()
            case "slow":
                self._slowdown = (fault, time.monotonic() + fault.seconds)
            case "partition":
                _drop_incoming_packets()

    def _hang(self) -> None:
        time.sleep(self._assignment.once_timeout_s)


def _drop_incoming_packets() -> None:
    """Emulate a partition without privileges: drop packets silently, except on torchrun's sockets."""
    program = ctypes.create_string_buffer(_DROP_EVERY_PACKET)
    inherited = {
        (connection.laddr, connection.raddr)
        for connection in psutil.Process(os.getppid()).net_connections("tcp")
    }
    for connection in psutil.Process().net_connections("tcp"):
        if (connection.laddr, connection.raddr) not in inherited:
            with (
                suppress(OSError),
                socket.fromfd(connection.fd, connection.family, connection.type) as duplicate,
            ):
                duplicate.setsockopt(
                    socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(program))
                )
