"""A fake network, and a fake `TCPStore`, which the controller and rank 0 of each replica serve."""

from itertools import count
from types import SimpleNamespace

from scheduler import RLock, SimpleQueue, WaitQueue
from torch.distributed import DistNetworkError, DistStoreError

CONTROLLER_ADDRESS = ("controller", 0)


class StoreAddress:
    """Unlike the real class, it accepts a host name."""

    def __init__(self, *, can_fail_over=False):
        self.value = CONTROLLER_ADDRESS

    def set(self, address):
        self.value = address


class Network:
    """The state that all connections share. A partition delays messages and does not close connections."""

    def __init__(self, scheduler, rng, delay_probability):
        self.scheduler = scheduler
        self.rng = rng
        self.changed = WaitQueue(scheduler)
        self.partitioned_hosts = set()
        self.stores = {}  # by address, while they are being served
        self._delay_probability = delay_probability
        self._ports = count(1)

    @property
    def store(self):
        """The controller's store, or None while no controller is running."""
        return self.stores.get(CONTROLLER_ADDRESS)

    def draw_latency_s(self):
        is_delayed = self.rng.random() < self._delay_probability
        return self.rng.uniform(0, 0.4) if is_delayed else self.rng.expovariate(300)

    def sleep_for_latency(self):
        self.scheduler.sleep(self.draw_latency_s())

    def can_reach(self, host, other_host):
        return host == other_host or self.partitioned_hosts.isdisjoint((host, other_host))

    def can_reach_store(self, host, address=CONTROLLER_ADDRESS):
        return address in self.stores and self.can_reach(host, address[0])

    def wait_for_route(self, host, other_host):
        if self.partitioned_hosts:
            self.changed.wait_for(lambda: self.can_reach(host, other_host))

    def start_store(self, address):
        store = self.stores[address] = Store(self.scheduler, address[0])
        self.changed.notify_all()
        return store

    def stop_store(self, address):
        store = self.stores.pop(address)
        store.is_closed = True
        store.changed.notify_all()
        self.changed.notify_all()

    def create_listener(self, host):
        address = (host, next(self._ports))
        return SimpleNamespace(getsockname=lambda: address)

    def serve_replica_store(self, listener, _timeout_s):
        address = listener.getsockname()
        self.start_store(address)
        self.scheduler.get_current_process().exit_callbacks.append(lambda: self.stop_store(address))

    def require_listener(self, address):
        self.wait_for_route(self.scheduler.get_current_process().host, address[0])
        if address not in self.stores:
            raise ConnectionRefusedError(f"no store listens at address={address}")

    def connect_to_store(self, store_address, timeout_s, _server_name=""):
        process = self.scheduler.get_current_process()
        host = process.host
        address = store_address.value
        if not self.changed.wait_for(lambda: self.can_reach_store(host, address), timeout_s):
            raise DistNetworkError(f"{host} did not reach address={address} within timeout_s={timeout_s}")
        store = self.stores[address]
        if store is self.store and process not in store.connected_processes:
            store.connected_processes.add(process)
            if self.rng.random() < 0.4:  # so that replicas reconnect to a new store at very different times
                self.scheduler.sleep(self.rng.uniform(0, 1))
        self.sleep_for_latency()
        return StoreClient(self, store, host, timeout_s)


class Store:
    """The server side of a `TCPStore`. Its methods take effect immediately."""

    def __init__(self, scheduler, host):
        self.host = host
        self.is_closed = False
        self.values = {}
        self.reports = SimpleQueue(scheduler)
        self.changed = WaitQueue(scheduler)
        self.connected_processes = set()
        self.decision_count = 0  # the number of keys that `compare_set` has written

    def set(self, key, value):
        self.values[key] = value
        self.changed.notify_all()

    def compare_set(self, key, expected, desired):
        if desired and self.values.get(key, b"") == expected:
            self.decision_count += 1
            self.set(key, desired)
        return self.values.get(key, expected)

    def append(self, key, value):
        self.values[key] = self.values.get(key, b"") + value

    def add(self, key, amount):
        total = int(self.values.get(key, 0)) + amount
        self.values[key] = b"%d" % total
        return total

    def check(self, keys):
        return all(key in self.values for key in keys)

    def delete_key(self, key):
        self.values.pop(key, None)

    def list_keys(self):
        return list(self.values)


class StoreClient:
    """A connection that serves one call at a time. The server may die before a call, or before its reply."""

    def __init__(self, network, store, host, timeout_s):
        self._network = network
        self._store = store
        self._host = host
        self._timeout_s = timeout_s
        self._lock = RLock(network.scheduler)

    def compare_set(self, key, expected, desired):
        return self._call(self._store.compare_set, key, expected, desired)

    def add(self, key, amount):
        return self._call(self._store.add, key, amount)

    def check(self, keys):
        return self._call(self._store.check, keys)

    def delete_key(self, key):
        return self._call(self._store.delete_key, key)

    def get(self, key):
        return self.multi_get([key])[0]

    def multi_get(self, keys):
        with self._lock:
            self._wait_for_keys(keys, self._timeout_s)
            return self._call(lambda: list(map(self._store.values.get, keys)))

    def wait(self, keys, timeout):
        with self._lock:
            self._wait_for_keys(keys, timeout.total_seconds())

    # As in c10d, the next four calls have no reply.

    def set(self, key, value):
        self.multi_set([key], [value])

    def multi_set(self, keys, values):
        with self._lock:
            self._send_request()
            for key, value in zip(keys, values, strict=True):
                self._store.set(key, value)

    def append(self, key, value):
        with self._lock:
            self._send_request()
            self._store.append(key, value)

    def queue_push(self, _key, message):
        with self._lock:
            self._send_request()
            self._store.reports.put(message)

    def _call(self, method, *arguments):
        with self._lock:
            self._send_request()
            result = method(*arguments)
            self._receive_reply()
            return result

    def _wait_for_keys(self, keys, timeout_s):
        store = self._store
        self._send_request()
        if not store.changed.wait_for(lambda: store.is_closed or store.check(keys), timeout_s):
            raise DistStoreError(f"keys={keys} were not set within timeout_s={timeout_s}")
        if store.is_closed:
            self._send_request()  # raises, once the reset of the connection has reached this host
        self._receive_reply()

    def _wait_for_packet(self):
        self._network.sleep_for_latency()
        self._network.wait_for_route(self._host, self._store.host)

    def _send_request(self):
        self._wait_for_packet()
        if self._store.is_closed:
            raise DistNetworkError("the server died before the request arrived")

    def _receive_reply(self):
        """A reply that is already in transit may arrive after the server has died."""
        self._wait_for_packet()
        if self._store.is_closed and self._network.rng.random() < 0.5:
            raise DistNetworkError("the server died before it sent the reply")
