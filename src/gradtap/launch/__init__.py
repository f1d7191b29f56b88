"""Starting, following and ending a command, for `gradtap run` and `gradtap check -- COMMAND`.

`launchers` puts `orders` in the command's environment and `startup/sitecustomize.py` on its PYTHONPATH, on all hosts.
When training begins in a worker, that module calls `gradtap.session`. Workers answer through `client` and `server`.

`run` waits for the job with `process`. `check` follows it with `supervision`, and `ending` ends it, by way of
`watchdog` if `check` has died. `dumps` and `stacks` tell where it hangs or has died.
"""
