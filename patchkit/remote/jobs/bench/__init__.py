"""The part of `patchkit bench` that runs beside the servers, here or on a host."""
