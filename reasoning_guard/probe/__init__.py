"""Measures what an endpoint does with a cap, an effort and a reasoning budget, and writes the policy tables for it."""
