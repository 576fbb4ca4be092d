"""A machine's top-level process and the services that it supervises."""
