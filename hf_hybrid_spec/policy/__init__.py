"""What to draft: sources, estimators and schedulers, on token lists. It cannot affect the output."""
