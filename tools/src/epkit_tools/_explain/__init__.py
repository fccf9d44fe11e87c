"""A placement as a report: for the terminal, or as a page."""
