"""Tests DDTree on a GPU machine that has a stock PyTorch image and no network.

`build` writes the kit and `rehearse` tries it on a CPU. The rest travels in the kit: `runner` runs
in the image's Python, and `scripts` and `stand_ins` in the environment that the runner makes.
"""
