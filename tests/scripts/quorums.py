"""Lets a training script wait for a restarted replica, so that a short run cannot end without it."""

import time


def wait_for_replicas(job, replica_count):
    """Wait until the quorum has `replica_count` members, and the next commit can admit all of them."""
    while replica_count:
        quorum = job._client.quorum
        if len(quorum.members) >= replica_count and job._manager.groups.is_ready_for(quorum):
            return
        time.sleep(0.01)
