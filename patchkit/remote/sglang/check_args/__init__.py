"""The part of `patchkit check-args` that runs where SGLang is."""
