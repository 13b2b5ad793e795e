"""The draft record, and the sources that propose tokens without running a model."""
