"""The service that runs SGLang on a host: its command, processes, flags, restart and log."""
