"""Reserves the most that an attempt can cost, and settles at what it did cost."""
