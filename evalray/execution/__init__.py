"""Where stages run: Ray Data actor pools, or a plain loop. The only code that uses Ray."""
