"""From flags, recipes and a stored run to the frozen settings of a command."""
