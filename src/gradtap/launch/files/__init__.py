"""Under `gradtap check`, keeping the job's Python processes from changing any file that existed before.

A write to such a file goes to a *stand-in*: a hidden file beside it, which later reads get too. Removing it is only
noted, and hides it. So the original is never touched, even if the job is killed or a real job is writing to it. New
files are made as usual. The processes of a host share their notes through a folder, with one small file for each.

`overlay` keeps the notes and says which file a name means. `protection` puts it behind Python's functions, with
`interruptions` for signal handlers; `libraries` behind those of others, with `databases` for SQLite. `presence` tells
the command whether that has been done. All import the standard library alone, and each other by relative names, since
the start-up module loads them without gradtap.
"""
