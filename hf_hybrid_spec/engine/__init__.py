"""The loop that sequences join and leave: draft, verify, accept. It does not know Transformers."""
