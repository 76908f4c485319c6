"""These hooks concern how a process starts and ends, and what it shares with its successor."""
