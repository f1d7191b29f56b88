"""Starting, following and ending a command, for `gradtap run`, `check` and `compare`.

`launchers` puts `orders` in the command's environment and `startup/sitecustomize.py` on its PYTHONPATH, on all hosts.
When training begins in a worker, that module calls `gradtap.session`. Workers answer through `client` and `server`.

`run` waits for the job with `process`. The others run it as a `job`, which `ending` ends, by way of `watchdog` if the
command has died. `dumps` and `stacks` tell where it hangs or has died.
`supervision` waits for the verdict on a user's script.
"""
