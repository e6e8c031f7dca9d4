"""What knows SGLang itself: its launch commands and arguments, and how to run it on a CPU."""
