"""Loopback mocks of each server's rules for reasoning state between turns.

They follow the vendors' documentation and users' reports, and share no code or data with the guard.
"""
