"""doctor: put hosts' environments side by side, and say what is wrong with each."""
