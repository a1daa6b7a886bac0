"""``make gpu-check``: the tests and the benchmark on this machine's GPU, within a deadline, in one report."""
