"""Functions that each write one model to the path they are given."""
