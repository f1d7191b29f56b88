"""Attaching inside someone else's script, for `gradtap run` and `gradtap check -- COMMAND`.

The command is started with `orders` in its environment and `startup/sitecustomize.py` on its PYTHONPATH, both of which
launchers hand on to their workers. When training begins in one of them, that module calls `worker`, and
`frameworks` or `loops` attaches. `duties` then sets up what was ordered, and the workers answer through `notes`.

`launchers` gets the orders to other hosts. `server` and `client` carry the notes, and tell a worker whether its orders
still hold.

`run` waits for the job with `process`. `check` ends it early: `trial` halts the workers, and `ending` ends them.
"""
