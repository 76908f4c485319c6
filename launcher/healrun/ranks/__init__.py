"""This node's rank processes: starting them, hearing from them, inspecting them and ending them."""
