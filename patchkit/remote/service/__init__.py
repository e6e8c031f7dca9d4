"""The service that runs SGLang on a host: its command, its processes and its health."""
