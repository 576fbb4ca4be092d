"""The command line, and the processes that run a job: the launcher, the controller and the host agents."""
