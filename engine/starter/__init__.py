"""A first config, from a look at the data and the machine. Nothing here imports torch, unless there is a GPU to ask."""
