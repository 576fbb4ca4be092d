"""The controller's state machine, which does no I/O. Start reading at `coordinator.py`."""
