"""Studies that are too long for the tests. Run each with `python -m experiments.NAME`."""
