"""How a model writes reasoning, text and calls: one description for prompt, grammar and parser."""
