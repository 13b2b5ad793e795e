"""The models that draft, each kind in a home of its own."""
