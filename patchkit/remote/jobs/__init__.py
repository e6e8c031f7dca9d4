"""Jobs: the parts of commands that need SGLang's dependencies, here or on a host."""
