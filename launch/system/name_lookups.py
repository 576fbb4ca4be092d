"""Disables the DNS lookups of c10d's store clients."""

import ctypes
import platform
import threading

from everstep.recovery.store_server import create_listener, serve_store


class _Resolver(ctypes.Structure):
    """The start of `struct __res_state` in resolv.h. Each thread has its own."""

    _fields_ = (("retrans", ctypes.c_int), ("retry", ctypes.c_int))


def disable_name_lookups() -> None:
    """Disable c10d's reverse DNS lookups in this process and its forks.

    c10d looks up the name of every address that it connects to, and one lost reply delays a recovery by 5 s.
    It stops doing so after one failed lookup. This function causes that failure, by connecting once from a
    thread whose resolver sends no queries.
    """

    def connect_with_no_resolver() -> None:
        libc = ctypes.CDLL(None)
        libc["__res_init"]()
        state = libc["__res_state"]
        state.restype = ctypes.POINTER(_Resolver)
        state().contents.retry = 0
        serve_store(create_listener(), 60)

    if platform.libc_ver()[0] == "glibc":
        thread = threading.Thread(target=connect_with_no_resolver)
        thread.start()
        thread.join()
