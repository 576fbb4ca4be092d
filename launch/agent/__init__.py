"""What runs on every host: the agent, each replica's torchrun, and its ranks."""
