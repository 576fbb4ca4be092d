"""The settings of `everstep run` and `everstep plan`: typed schemas, Hydra presets and their loader."""
