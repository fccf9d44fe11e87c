"""What epkit reads from disk and writes to it: models, the compile cache and compiled files."""
