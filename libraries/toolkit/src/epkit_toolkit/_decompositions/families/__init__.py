"""The rules, with one module for each family of operators. Every module here is imported."""
