"""`watch` measures each step and writes the log; `findings` judges it, live and afterwards; `report` draws it."""
