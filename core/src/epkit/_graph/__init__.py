"""Loading and checking a model, and the read-only graph that results."""
