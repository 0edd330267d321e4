"""Adds to Triton's interpreter the checks that a GPU would make with a crash, and a GPU's rounding."""

from dataclasses import replace

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder


def _divide(builder, left, right):
    """In fp32, a GPU multiplies by a rounded reciprocal."""
    if left.data.dtype != np.float32:
        return builder.binary_op(left, right, np.divide)
    return builder.binary_op(left, right, lambda a, b: a * np.reciprocal(b))


def _exp(builder, x):
    """A GPU has only powers of two, so the exponent is rounded once more."""
    return builder.unary_op(x, lambda a: np.exp2(a * a.dtype.type(np.log2(np.e))))


class CheckedInterpreter:
    def __init__(self, monkeypatch):
        self.launches = []  # (kernel name, grid)
        self.last_programs = None  # if set, only this many programs at the grid's end run
        self._spans, self._skipped = [], 0
        call = GridExecutor.__call__
        load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

        # Two things take half of the interpreter's time and check nothing: patching `tl` again at each call
        # of a helper, and computing overflow assertions that it then ignores.
        patched, patch, builder = {}, interpreter._patch_lang, interpreter.interpreter_builder
        monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))

        def patch_once(function):
            if function.__module__ not in patched:
                patched[function.__module__] = patch(function)
            return patched[function.__module__]

        def checked_call(executor, *args, **kwargs):
            tensors = [arg for arg in tree_leaves((args, kwargs)) if isinstance(arg, torch.Tensor)]
            assert all(tensor.is_contiguous() and tensor.dtype != torch.bfloat16 for tensor in tensors)
            self._spans = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
            self.launches.append((executor.fn.__name__, executor.grid))
            (programs,) = executor.grid
            self._skipped = max(0, programs - (self.last_programs or programs))
            executor.grid = (programs - self._skipped,)
            patched.clear()
            return call(executor, *args, **kwargs)

        def set_grid_idx(builder, x, y, z):
            builder.grid_idx = (x + self._skipped, y, z)

        def checked_load(builder, pointers, mask, other, *args, **kwargs):
            assert other is not None or mask.data.all(), "a masked load without `other` is undefined on a GPU"
            self._check(pointers, mask)
            return load(builder, pointers, mask, other, *args, **kwargs)

        def checked_store(builder, pointers, value, mask, *args, **kwargs):
            self._check(pointers, mask)
            return store(builder, pointers, value, mask, *args, **kwargs)

        monkeypatch.setattr(InterpreterBuilder, "create_fdiv", _divide)
        monkeypatch.setattr(InterpreterBuilder, "create_exp", _exp)
        monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
        monkeypatch.setattr(GridExecutor, "__call__", checked_call)
        monkeypatch.setattr(InterpreterBuilder, "set_grid_idx", set_grid_idx)
        monkeypatch.setattr(InterpreterBuilder, "create_masked_load", checked_load)
        monkeypatch.setattr(InterpreterBuilder, "create_masked_store", checked_store)

    def _check(self, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            assert any(start <= low and high < stop for start, stop in self._spans), "access out of bounds"
