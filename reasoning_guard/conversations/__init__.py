"""State that persists between the calls of a conversation: its reasoning and its model."""
