"""`trimul run`: patching every model that a command builds, with no edit to the command.

`command` starts it with `startup/sitecustomize.py` on its path. In each Python process, that hands triangle
layers to `layers` and cuEquivariance's function to `redirect`. Both show first calls to `observe`, which
writes in the `ledger`.
"""
