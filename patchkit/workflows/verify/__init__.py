"""verify: run a tree's checks (rungs) in order, from compiling it to serving with it."""
