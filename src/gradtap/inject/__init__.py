"""Attaching inside someone else's script, for `gradtap run`.

`process` starts the command with `startup/sitecustomize.py` on its PYTHONPATH, which launchers hand on to their
workers. When training begins in one of them, that module calls `worker`, which attaches and watches.
"""
