"""Channel in, capacity out. Nothing here knows of states or time."""
