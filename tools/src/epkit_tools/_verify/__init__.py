"""What `epkit verify` does: cutting a model into pieces, running both sides, and judging."""
