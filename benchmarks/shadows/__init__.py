"""How well shadows find a cheaper setting, through the real client."""
