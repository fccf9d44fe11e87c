"""Lowerings by operator family. Importing a module registers its operators."""
