"""A run's event log, and the time accounting, reports and metrics that are derived from it."""
