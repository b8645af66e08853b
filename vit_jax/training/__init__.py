"""The one trainer. It imports no model and no task: a config names its task in a registry."""
