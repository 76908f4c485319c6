"""The transport between nodes. It knows who leads and who is there, and nothing of what the messages mean."""
