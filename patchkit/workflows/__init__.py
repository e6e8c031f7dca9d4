"""What each command does: one module or folder a command. `cli/` only parses and prints."""
