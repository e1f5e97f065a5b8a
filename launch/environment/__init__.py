"""The Python environment that jobs run in: where it is, how it is made, and how programs are run in it."""
