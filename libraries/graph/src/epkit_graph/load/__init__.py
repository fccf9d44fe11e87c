"""Reading and checking a model, and writing a graph back as one."""
