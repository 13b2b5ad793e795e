"""The multi-token prediction layers that are stored with a target."""
