"""Kornia's augmentations on a batch, and albumentations' on a sample.

Either library draws the parameters, and we move the image and its targets as one.
"""
