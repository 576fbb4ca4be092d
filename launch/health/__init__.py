"""Discovers a host's GPUs, monitors their health and sets their power limits."""
