"""The built-in policies. Each is registered in pyproject.toml, as a plug-in would be."""
