"""Turns a run's samples into a recommended strategy, with no I/O. The entry point is `findings.build_findings`."""
