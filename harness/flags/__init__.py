"""Every flag, declared once with its help and its parser. The command line and the Python API both follow from it."""
