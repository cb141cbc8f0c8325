"""The cluster simulator, and the measured profiles that it runs on."""
