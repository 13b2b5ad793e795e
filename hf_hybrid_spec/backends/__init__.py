"""The ways to run a model. table.py lists them, and contract.py says what each must supply."""
