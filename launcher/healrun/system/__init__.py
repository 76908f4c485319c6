"""The operating system: the event loop, processes, signals, the console and files."""
