"""`attach`, and the object that users hold. Its methods check arguments, and leave the work to `ops`."""
