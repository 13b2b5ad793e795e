"""The ways to run a model's passes, the table of them, and the probes that vouch for them."""
