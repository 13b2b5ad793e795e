"""Everything that touches Transformers, private and version-dependent use included."""
