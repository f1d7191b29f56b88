"""Attaching inside someone else's script, for `gradtap run` and `gradtap check -- COMMAND`.

When training begins, the start-up module calls `worker`, which makes the process's one `Session`. `frameworks` or
`loops` attaches, the second through `attaching`, and `monitoring` adds what was ordered. Under `check`, `trial` reports
and halts.
"""
