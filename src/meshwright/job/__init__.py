"""From a config to a model that is built, split and filled."""
