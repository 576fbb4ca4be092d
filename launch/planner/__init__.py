"""The cost model and the failure simulation behind `everstep plan`."""
