"""A `SignedStore` accepts a value only under the key, secret and version that it was signed for."""

from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import HashStore

from everstep.recovery.signed_store import InvalidValueError, SignedStore, Signer


@given(st.text(), st.text(min_size=1), st.binary(), st.data())
def test_a_value_is_valid_only_unchanged_under_its_key_and_secret(key, suffix, value, data):
    signer = Signer(b"secret")
    signed = signer.sign_value(key, value)
    assert signer.verify_value(key, signed) == value
    index = data.draw(st.integers(0, len(signed) - 1))
    flipped = signed[:index] + bytes([signed[index] ^ 1]) + signed[index + 1 :]
    others = [Signer(b"other"), Signer(b"secret", suffix)]
    copies = [signer.sign_value(key + suffix, value), *(other.sign_value(key, value) for other in others)]
    for invalid in (value, signed[:index], flipped, *copies):
        with pytest.raises(InvalidValueError, match="not signed for that key"):
            signer.verify_value(key, invalid)


def test_a_reader_ignores_an_older_value_of_a_key():
    store, clock = HashStore(), count(1)
    writer = SignedStore(store, Signer(b"secret", get_version=lambda: (0, next(clock))))
    reader = SignedStore(store, Signer(b"secret"))
    writer.set("key", b"old")
    replayed = store.get("key")
    writer.set("key", b"new")
    assert reader.get_or_empty("key") == reader.get("key") == b"new"
    store.set("key", replayed)
    assert reader.get_or_empty("key") == b""
    with pytest.raises(InvalidValueError, match="older"):
        reader.get("key")
    SignedStore(store, Signer(b"secret", get_version=lambda: (1, 0))).set("key", b"of the next controller")
    assert reader.get("key") == b"of the next controller"


def test_a_replayed_vote_counts_once():
    store = HashStore()
    signed_store = SignedStore(store, Signer(b"secret"))
    signed_store.append("votes", b"first")
    store.append("votes", store.get("votes"))
    signed_store.append("votes", b"second")
    assert signed_store.get_appended("votes") == [b"first", b"second"]


def test_a_deleted_key_is_not_reported_as_a_foreign_write():
    signed_store = SignedStore(HashStore(), Signer(b"secret"))
    signed_store.set("decision", b"commit")
    signed_store.delete_key("decision")
    with pytest.raises(InvalidValueError, match="was deleted") as raised:
        signed_store.get_existing("decision")
    assert "outside the job" not in str(raised.value)
