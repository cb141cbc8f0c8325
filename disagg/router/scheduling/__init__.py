"""When and where each request runs, and how many workers the load needs. Nothing here does I/O or reads a clock."""
