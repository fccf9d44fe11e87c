"""Small Python utilities that all of epkit's packages share. None of them knows about graphs."""
