"""The epkit command line."""
