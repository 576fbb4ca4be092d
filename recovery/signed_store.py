"""A client of a c10d store that signs the values it writes and verifies the values it reads."""

import hashlib
import hmac
import struct
import sys
from collections.abc import Callable
from typing import Any

from everstep.recovery.signing import TAG_BYTES

Version = tuple[int, int]

_UNVERSIONED = (0, 0)  # equal values then have equal signatures, which `compare_set` requires
_VERSION = struct.Struct(">QQ")
_LENGTH_BYTES = 4
_VALUELESS_METHODS = frozenset({"check", "delete_key", "list_keys", "num_keys", "wait"})


class InvalidValueError(RuntimeError):
    """A value in the store failed verification, or was deleted."""


def _create_tampering_error(key: str, problem: str) -> InvalidValueError:
    return InvalidValueError(
        f"the value of {key!r} in the controller's store {problem}: "
        "a process outside the job has written to the store"
    )


class Signer:
    """Binds values to their keys, and records the newest verified version of each versioned key."""

    def __init__(
        self, secret: bytes, prefix: str = "", get_version: Callable[[], Version] = lambda: _UNVERSIONED
    ) -> None:
        """`prefix` is that of a `PrefixStore`. `get_version` must not decrease during a launch."""
        # A derived key, so that no signed report is a valid value, and no value a valid report.
        signing_key = hmac.digest(secret, f"store/{prefix}".encode(), "sha256")
        # Keyed BLAKE2b is a MAC. For a short value it is faster than an HMAC, which also releases the GIL.
        self._keyed_hash = hashlib.blake2b(key=signing_key, digest_size=TAG_BYTES)
        self._prefix = prefix
        self._get_version = get_version
        self._newest_versions: dict[str, Version] = {}
        self._warnings: set[str] = set()

    def sign_value(self, key: str, value: bytes) -> bytes:
        payload = _VERSION.pack(*self._get_version()) + value
        return self._compute_tag(key, payload) + payload

    def verify_value(self, key: str, signed: bytes) -> bytes:
        tag, payload = signed[:TAG_BYTES], signed[TAG_BYTES:]
        if not hmac.compare_digest(tag, self._compute_tag(key, payload)):
            full_key = f"{self._prefix}/{key}" if self._prefix else key
            raise _create_tampering_error(full_key, "is not signed for that key with the run's secret")
        version = _VERSION.unpack_from(payload)
        if version < self._newest_versions.get(key, _UNVERSIONED):
            raise _create_tampering_error(key, "is older than one that was read before")
        if version != _UNVERSIONED:
            self._newest_versions[key] = version
        return payload[_VERSION.size :]

    def warn_once(self, error: InvalidValueError) -> None:
        """Print each distinct `error` once. A reader that ignores an invalid value may read it many times."""
        if str(error) not in self._warnings:
            self._warnings.add(str(error))
            print(f"everstep: {error}. The value is ignored.", file=sys.__stderr__, flush=True)

    def _compute_tag(self, key: str, payload: bytes) -> bytes:
        keyed_hash = self._keyed_hash.copy()
        keyed_hash.update(_add_length(key.encode()) + payload)
        return keyed_hash.digest()


class SignedStore:
    """Each method is one call of `store`. A value that fails verification raises `InvalidValueError`.

    The counters of `add` and the existence of a key cannot be signed, so callers use them only as hints.
    """

    def __init__(self, store: Any, signer: Signer) -> None:
        self._store = store
        self._signer = signer

    def __getattr__(self, name: str) -> Any:
        if name not in _VALUELESS_METHODS:
            raise AttributeError(f"SignedStore has no verified form of {name}()")
        return getattr(self._store, name)

    def add(self, key: str, amount: int) -> int:
        return self._store.add(key, amount)  # type: ignore[no-any-return]

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, self._signer.sign_value(key, value))

    def get(self, key: str) -> bytes:
        """Block until `key` exists."""
        return self._verify_existing(key, self._store.get(key))

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return list(map(self._signer.verify_value, keys, self._store.multi_get(keys)))

    def get_existing(self, key: str) -> bytes:
        """Like `get`, for a key that is known to have existed."""
        return self._verify_existing(key, self._read_raw(key))

    def get_or_empty(self, key: str) -> bytes:
        """Read a key that the controller rewrites. A missing or invalid value gives `b""`."""
        try:
            signed = self._read_raw(key)
            return self._signer.verify_value(key, signed) if signed else b""
        except InvalidValueError as error:
            self._signer.warn_once(error)
            return b""

    def compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        """An empty `expected` stands for a missing key."""
        sign = self._signer.sign_value
        signed_expected = sign(key, expected) if expected else b""
        current = self._store.compare_set(key, signed_expected, sign(key, desired))
        return self._signer.verify_value(key, current)

    def append(self, key: str, value: bytes) -> None:
        self._store.append(key, _add_length(self._signer.sign_value(key, value)))

    def get_appended(self, key: str) -> list[bytes]:
        """Return the distinct values of `append`, in order. A replayed copy therefore counts once."""
        content = self._read_raw(key)
        offset = 0
        values = []
        while offset < len(content):
            start = offset + _LENGTH_BYTES
            offset = start + int.from_bytes(content[offset:start])
            values.append(self._signer.verify_value(key, content[start:offset]))
        return list(dict.fromkeys(values))

    def _verify_existing(self, key: str, signed: bytes) -> bytes:
        if not signed:
            raise InvalidValueError(
                f"{key!r} was deleted from the controller's store before this replica read it. "
                "The controller deletes a step's keys once the other replicas have committed the next step"
            )
        return self._signer.verify_value(key, signed)

    def _read_raw(self, key: str) -> bytes:
        """Read `key` in one round trip, where `get` takes two. A missing key gives `b""`."""
        return self._store.compare_set(key, b"", b"")  # type: ignore[no-any-return]


def _add_length(content: bytes) -> bytes:
    return len(content).to_bytes(_LENGTH_BYTES) + content
