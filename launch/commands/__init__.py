"""The options and implementations of the `everstep` commands. `run` is in `launch/launcher.py`."""
