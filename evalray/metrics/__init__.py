"""Pure functions that measure copying, and the statistics that summarise them."""
