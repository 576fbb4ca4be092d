"""Formats a job's progress and events for the terminal."""
