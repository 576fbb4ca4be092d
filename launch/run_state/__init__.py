"""The files through which the processes and launches of one run share state."""
