"""Running routers and workers as processes, and the supervisor behind `disagg serve`."""
