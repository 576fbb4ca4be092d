"""Operating-system helpers for processes, sockets and environment variables."""
