"""Rates, the cost of a response, and the bound on a request."""
