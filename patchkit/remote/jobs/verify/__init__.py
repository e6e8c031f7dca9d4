"""The checks of `verify --launch`, which need SGLang's own Python."""
