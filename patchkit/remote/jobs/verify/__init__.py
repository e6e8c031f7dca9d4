"""The rungs that need SGLang's own Python: import, arguments, start and smoke."""
