"""The plain data that policies read and yield."""
