"""What outlasts a process: models as they were opened, the cache, and packages."""
