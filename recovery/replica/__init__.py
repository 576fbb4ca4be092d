"""The code that runs in a rank: a step (`transaction.py`), and membership in quorums (`manager.py`)."""
