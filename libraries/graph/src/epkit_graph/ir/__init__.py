"""The read-only graph and the types of its values."""
