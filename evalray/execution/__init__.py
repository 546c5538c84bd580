"""Where a suite's stages run: on Ray Data actor pools, or inline in this process."""
