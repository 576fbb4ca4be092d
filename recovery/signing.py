"""Signs and verifies messages with an HMAC of the run's secret."""

import hmac

from msgspec import msgpack

TAG_BYTES = 32


def sign_message(secret: bytes, message: object) -> bytes:
    body = msgpack.encode(message)
    return hmac.digest(secret, body, "sha256") + body


def verify_message[T](secret: bytes, signed: bytes, message_type: type[T]) -> T | None:
    """Return the decoded message, or None if it was not signed with `secret`."""
    tag, body = signed[:TAG_BYTES], signed[TAG_BYTES:]
    is_authentic = hmac.compare_digest(tag, hmac.digest(secret, body, "sha256"))
    return msgpack.decode(body, type=message_type) if is_authentic else None
