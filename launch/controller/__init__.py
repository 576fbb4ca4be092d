"""The controller and checkpoint writer processes, and their failover between hosts."""
