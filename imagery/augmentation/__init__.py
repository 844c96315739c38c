"""Kornia's augmentations on a whole batch: kornia draws the parameters, and we move image and targets as one."""

from .batch import BatchAugmentation

__all__ = ["BatchAugmentation"]
