"""Read the command that starts an SGLang server.

`command` reads a list of arguments, `shell` a shell script, and `unit` a systemd unit. Nothing
is ever run. `takeover` gives a starting server its deployed flags.

Finding a host's environment uses this package, so it also works on Python 3.8.
"""
