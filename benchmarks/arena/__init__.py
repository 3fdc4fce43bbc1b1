"""Compares the bare SDK with the guard, through the real client, in scenarios drawn from a seed."""
