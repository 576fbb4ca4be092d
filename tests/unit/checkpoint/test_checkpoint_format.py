"""Decoding manifests and chunks, choosing bases, and pruning."""

import json
import shutil

import numpy as np
import pytest
import torch
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st
from saving import Training, directory_of, flip, restored

from everstep.checkpoint import CheckpointError, codec, format, memory, staging
from everstep.checkpoint.catalog import CheckpointName, Manifest, RankFile, choose_base, select_prunable
from everstep.checkpoint.format import (
    CheckpointRef,
    Chunk,
    CorruptCheckpointError,
    Header,
    compute_checksum,
    decode_manifest,
    encode_manifest,
    split_buffers,
)
from everstep.checkpoint.reader import open_snapshot
from everstep.checkpoint.serialization import flatten
from everstep.checkpoint.storage import Storage
from everstep.checkpoint.writer import Writer

counts = st.integers(0, 2**40)
headers = st.builds(
    Header,
    counts,
    st.integers(1, 64),
    counts,
    st.none() | st.text(),
    facts=st.dictionaries(st.text(), st.text()),
)
files = st.builds(RankFile, counts, counts, st.binary(), counts, st.booleans())
manifests = st.builds(Manifest, headers, st.floats(0, 2e9), st.lists(files, max_size=3))


@given(manifests, st.integers(0), st.integers(1, 255))
def test_manifest_round_trips_and_detects_corruption(manifest, offset, bits):
    encoded = bytearray(encode_manifest(manifest))
    assert decode_manifest(bytes(encoded), Manifest) == manifest
    with pytest.raises(CorruptCheckpointError):
        decode_manifest(bytes(encoded[: offset % (len(encoded) - 1)]), Manifest)
    encoded[offset % (len(encoded) - 1)] ^= bits  # the last byte is a newline
    with pytest.raises(CorruptCheckpointError):
        decode_manifest(bytes(encoded), Manifest)


@given(st.binary() | st.just(b'{"checksum":"","content":' + b"[" * 100_000))
def test_arbitrary_bytes_are_a_corrupt_manifest(data):
    with pytest.raises(CorruptCheckpointError):
        decode_manifest(data, Manifest)


def test_newer_format_is_rejected_and_not_skipped_as_corrupt(tmp_path, monkeypatch):
    training = Training()
    training.train_and_save(tmp_path, [1])
    monkeypatch.setattr(format, "FORMAT_VERSION", 2)
    training.train_and_save(tmp_path / "newer", [2])
    monkeypatch.undo()
    shutil.move(directory_of(tmp_path / "newer", 2), tmp_path)
    with pytest.raises(CheckpointError, match="version 2, which needs a newer everstep"):
        restored(tmp_path)


def test_base_must_be_a_sibling_directory():
    with pytest.raises(CorruptCheckpointError):
        decode_manifest(encode_manifest(Manifest(Header(1, 1), 0.0, [], "../step-00000001.0.a", 1)), Manifest)


def test_format_version_1_is_restored():
    directory = ROOT / "tests" / "data" / "format-1"
    for step, digest in json.loads((directory / "digests.json").read_text()).items():
        assert restored(directory, int(step), width=16) == (int(step), digest)


@given(st.sampled_from([1, 2, 4, 8, 16]), st.integers(1, 3000), st.integers(0, 2**32), st.data())
def test_codec_round_trip_is_bit_exact(item_size, items, seed, data):
    generator = np.random.default_rng(seed)
    base, noise = (
        generator.integers(0, data.draw(st.sampled_from([1, 4, 256])), item_size * items, np.uint8)
        for _ in range(2)
    )
    chunk = (base ^ noise * (generator.random(len(base)) < data.draw(st.sampled_from([0, 0.1, 1])))).tobytes()
    old = data.draw(st.sampled_from([None, base.tobytes()]))
    encoding, stored = codec.encode(chunk, item_size, old)
    assert len(stored) <= len(chunk)
    assert bytes(codec.decode(encoding, stored, item_size, lambda: old)) == chunk


def test_codec_chooses_the_smallest_encoding():
    weights, other = np.random.default_rng(0).standard_normal((2, 100_000), np.float32)
    noise = np.random.default_rng(0).bytes(weights.nbytes)
    assert codec.encode((weights * 1.0001).tobytes(), 4, weights.tobytes())[0] == "difference"
    assert codec.encode(np.sign(other).tobytes(), 4, weights.tobytes())[0] == "compressed"
    assert codec.encode(noise, 4, weights.tobytes())[0] == "raw"


@pytest.mark.parametrize("is_base_corrupt", [False, True])
def test_thread_count_does_not_change_the_written_bytes(tmp_path, monkeypatch, is_base_corrupt):
    monkeypatch.setattr(staging, "CHUNK_BYTES", 4096)
    generator = torch.Generator().manual_seed(0)
    old, noise = torch.randint(-(2**31), 2**31, (2, 60, 1024), generator=generator, dtype=torch.int32)
    new = old + noise * (torch.arange(60) % 3 == 1)[:, None] + (torch.arange(60) % 3 == 2)[:, None]
    written = []
    for thread_count in (0, 3):
        directory = tmp_path / str(thread_count)
        writer = Writer(Storage(directory), keep=3, deltas=3, thread_count=thread_count)
        for step, weights in enumerate((old, old, new), 1):
            pending = writer.begin(Header(step, 1))
            section = staging.create_section(flatten(weights), {})
            writer.publish(pending, [writer.write(pending, 0, staging.StagedState([section]))])
            if is_base_corrupt and step == 2:
                flip(directory / pending.directory / "rank-0.data")
        with open_snapshot(CheckpointRef(str(directory / pending.directory))).open_shard(0) as shard:
            assert b"".join(map(shard.read_chunk, range(60))) == new.numpy().tobytes()
            encodings = {entry.encoding for entry in shard.stored}
        assert encodings == ({"raw"} if is_base_corrupt else {"raw", "same", "difference"})
        written.append((directory / pending.directory / "rank-0.data").read_bytes())
    assert written[0] == written[1]


@given(st.lists(st.binary(max_size=9)), st.integers(1, 12))
def test_split_buffers_keeps_every_byte_in_order(buffers, size):
    data = b"".join(buffers)
    expected = [data[start : start + size] for start in range(0, len(data), size)]
    assert [
        b"".join(views) for views in split_buffers(map(memoryview, buffers), map(len, expected))
    ] == expected


@given(st.lists(st.integers(1, 100)), st.integers(1, 9))
def test_stripes_cover_each_chunk_once_and_are_about_equal(sizes, count):
    stripes = memory.get_stripe_ranges([Chunk(size, 1) for size in sizes], count)
    assert [index for stripe in stripes for index in stripe] == list(range(len(sizes)))
    assert all(sum(sizes[i] for i in stripe) <= sum(sizes) / count + 100 for stripe in stripes)


@given(st.lists(st.binary(min_size=1, max_size=9)), st.integers(1, 20))
def test_short_writes_are_completed(buffers, max_write_size):
    written = bytearray()

    def write(_, views, offset):
        assert offset == len(written)
        written.extend(b"".join(views)[:max_write_size])
        return len(written) - offset

    memory.transfer_buffers(write, 0, list(map(memoryview, buffers)), 0)
    assert compute_checksum([written]) == compute_checksum(buffers)


@given(st.integers(1, 4), st.integers(0, 4), st.lists(st.integers(-3, 5), max_size=30))
def test_pruning_keeps_recent_checkpoints_and_their_bases(keep, deltas, step_increments):
    manifests_by_name = {}
    step = 0
    for timestamp, increment in enumerate(step_increments):
        step = max(1, step + increment)  # the step decreases after a fallback
        header = Header(step, 1)
        name = CheckpointName(0, step, timestamp)
        manifests_by_name[name] = Manifest(header, 0.0, [], *choose_base(manifests_by_name, header, deltas))
        assert manifests_by_name[name].delta <= deltas
        recent = sorted({saved.step for saved in manifests_by_name if saved.step <= step})[-keep:]
        for pruned in select_prunable(manifests_by_name, name, keep):
            del manifests_by_name[pruned]
            # Every delta must have its base after each removal, because pruning may be killed.
            assert all(
                manifests_by_name[CheckpointName.parse(manifest.base)].base is None
                for manifest in manifests_by_name.values()
                if manifest.base
            )
        assert name in manifests_by_name
        assert {saved.step for saved in manifests_by_name} >= set(recent)
        if all(saved.step <= step for saved in manifests_by_name):
            assert len(manifests_by_name) <= 2 * keep + 1


def test_corrupt_base_leaves_a_valid_checkpoint(tmp_path):
    digests = Training().train_and_save(tmp_path, range(1, 9), keep=2, deltas=3)
    flip(directory_of(tmp_path, 6) / "rank-0.data", 0)
    assert restored(tmp_path) == (2, digests[2])
