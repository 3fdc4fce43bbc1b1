"""Limiters decide whether an attempt may be sent now, and with how large a cap. `base.py` has their protocol."""
