"""upgrade: carry the applied series to another release."""
