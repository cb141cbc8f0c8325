"""Commands, and the launcher behind `disagg serve`."""
