"""The decode loop: the only code that can affect the output."""
