"""Writes scored samples to a run directory: from an experiment, a trial of a strategy, or an imported file."""
