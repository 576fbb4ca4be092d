"""Membership, the assignment of micro-batches, the all-reduce of gradients, commits and rejoins."""
