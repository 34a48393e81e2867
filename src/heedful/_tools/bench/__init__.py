"""`heedful bench`: named cases, timed beside the peers that are installed."""
