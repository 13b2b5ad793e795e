"""What to draft: sources, estimators and schedulers. It cannot affect the output."""
