"""Finds a cheaper setting for a route from its own traffic, without labelled data."""
