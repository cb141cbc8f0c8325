"""Settings, and the errors that users see."""
