SETUPS = []
