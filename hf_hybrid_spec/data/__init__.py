"""Reading prompt files, and reading and writing traces."""
