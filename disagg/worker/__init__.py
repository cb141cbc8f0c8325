"""What both roles share: the control socket, the engine thread, metrics and health."""
