"""`Objects` in a DataLoader's batches. It stands apart so that `objects` needs no torch."""

from torch.utils.data._utils.collate import default_collate_fn_map

from .objects import Objects as Objects

# torch's documented way to teach every DataLoader a type: a batch holds a list, with one `Objects` for each image.
default_collate_fn_map[Objects] = lambda samples, **_: list(samples)
