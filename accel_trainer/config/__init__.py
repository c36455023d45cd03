"""The settings: their schema, and reading them from files, dicts and the command line."""
