"""The code tool, for agent frameworks. Each framework has a module here, which is the only place that imports it."""
