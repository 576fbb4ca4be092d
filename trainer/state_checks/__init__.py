"""Detection of state that a training loop changes but does not pass to `Job(state=...)`."""
