"""What a router knows of its workers: where they are, how busy they are, and which prefixes they hold."""
