"""One module a command: the call, the output and the exit status. The work is imported late, to keep `--help` fast."""
