"""State that outlives a call: histories, documents and budget accounts, in memory, SQLite or Redis."""
