"""What a run is made of, how its folder stores it, and how questions are read from files."""
