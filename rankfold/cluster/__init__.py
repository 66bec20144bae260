"""Where workers run, in this process or as Ray actors, and how a pass is driven through them."""
