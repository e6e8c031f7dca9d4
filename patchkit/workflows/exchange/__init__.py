"""import and export: series as patch files, and as a patched wheel."""
