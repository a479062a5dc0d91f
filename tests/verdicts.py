"""Comparing verdicts in tests."""

import dataclasses

import torch


def assert_same(first, second):
    for field in dataclasses.fields(first):
        torch.testing.assert_close(getattr(first, field.name), getattr(second, field.name), rtol=0, atol=0)
