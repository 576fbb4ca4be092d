"""Recording a branch's origin, the checkpoint that it started from.

The origin is the fallback for a corrupt checkpoint until the branch has two checkpoints of its own. It is
also the last resort of a rollback.
"""

from msgspec import structs

from everstep.checkpoint.catalog import MAX_MANIFEST_BYTES, CheckpointName
from everstep.checkpoint.format import (
    CheckpointRef,
    CorruptCheckpointError,
    Sources,
    decode_manifest,
    encode_manifest,
)
from everstep.checkpoint.storage import Storage, with_retries


@with_retries
def write_origin(storage: Storage, sources: Sources) -> None:
    """Record the first durable checkpoint in `sources.origins`, in a file that no manifest depends on."""
    origin = next((ref for ref in sources.origins or sources.rollback_origins if not ref.in_memory), None)
    if origin is None:
        storage.remove(_get_file_name(sources.branch))  # a launch that took no snapshot may have left one
        return
    # A sibling is recorded by name, so that the directory can be moved.
    relative = structs.replace(origin, location=origin.location.removeprefix(f"{storage.url}/"))
    with storage.create(_get_file_name(sources.branch)) as write:
        write(encode_manifest(relative))


def read_fallback_origins(
    storage: Storage, published: list[CheckpointName], branch: int
) -> tuple[CheckpointRef, ...]:
    """Return the recorded origin of `branch`, unless `published` has two checkpoints of that branch."""
    if sum(name.branch == branch for name in published) > 1:
        return ()
    return read_origins(storage, branch)


def read_origins(storage: Storage, branch: int) -> tuple[CheckpointRef, ...]:
    """Return the recorded origin of `branch`, or nothing if the record is missing or corrupt."""
    try:
        origin = decode_manifest(storage.read(_get_file_name(branch), 0, MAX_MANIFEST_BYTES), CheckpointRef)
    except CorruptCheckpointError:
        return ()
    is_sibling = "/" not in origin.location
    return (structs.replace(origin, location=f"{storage.url}/{origin.location}") if is_sibling else origin,)


def _get_file_name(branch: int) -> str:
    return f"branch-{branch}.origin.json"
