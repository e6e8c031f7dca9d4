"""The installed SGLang package: where it is, which files it has, and its RECORD."""
