"""Writing files safely, and moving folders to and from the Hugging Face Hub."""
