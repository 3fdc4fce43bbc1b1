"""Counts stay exact, and nothing grows, over a long run of each path."""
