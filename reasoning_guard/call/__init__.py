"""The state machine that decides and ends a call, and the rules that it applies. It does no I/O."""
