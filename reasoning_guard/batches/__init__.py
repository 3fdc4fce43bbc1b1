"""Runs the Batch API's lines under the guard: validate, reserve, submit, collect, and resubmit once."""
