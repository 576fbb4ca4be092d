"""Combines the changes that a step's micro-batches make to module buffers and attributes.

A forward may change state, such as the running statistics of batch normalization. Replicas compute different
micro-batches, so each change is recorded and rolled back (`module_snapshot`). A reduction is chosen for it
(`rules`, using `probe`), the changes are combined in a fixed order (`reductions`), and the result is written
on every replica when the step commits (`update`).
"""
