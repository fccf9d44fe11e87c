"""One module for each command. Each imports what is slow only when its command runs."""
