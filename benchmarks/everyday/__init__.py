"""Votes on a real model's replies to everyday prompts."""
