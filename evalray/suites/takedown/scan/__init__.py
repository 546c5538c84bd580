"""`evalray score` on outputs that have no truth: a search of logs for quotes of a blocklist."""
