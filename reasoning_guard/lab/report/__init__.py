"""Results as text, tables, JSON and HTML, for lab runs (`lab_*`) and usage logs (`usage_*`).

Only the HTML pages need the `cli` extra.
"""
