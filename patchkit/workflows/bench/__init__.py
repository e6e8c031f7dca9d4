"""`bench`: run the sweep that an applied series supplies, and store its figures."""
