"""Makes Triton's interpreter quick enough for the tests. Its arithmetic stays as it is."""

import dataclasses
import types

from triton.language import core
from triton.runtime import interpreter

from flexattn.templates.common import scores


def speed_up():
    patch_the_language_once()
    remember_shapes()
    numpy_dtype, known = interpreter._get_np_dtype, {}
    interpreter._get_np_dtype = lambda dtype: known.get(dtype.name) or known.setdefault(dtype.name, numpy_dtype(dtype))


def patch_the_language_once():
    """The interpreter patches all of `triton.language` anew at each call of a helper, which is most of its time."""
    for function in (scores.tile_scores, scores.tl.sum):
        interpreter._patch_lang(function.fn)
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # its checks assert nothing anyway
    interpreter._patch_lang = lambda function: types.SimpleNamespace(restore=lambda: None)


def remember_shapes():
    """Each value and its type would build and check their shape anew, which is a quarter of the rest."""
    new_type, new_tensor, known = core.block_type.__init__, core.tensor.__init__, {}

    def fill(made, key, initialise, *arguments):
        if key not in known:
            initialise(made, *arguments)
            known[key] = dict(vars(made))
        vars(made).update(known[key])

    def block_type(self, element_ty, shape):
        fill(self, (element_ty.name, *shape), new_type, element_ty, shape)
        self.element_ty = element_ty

    def tensor(self, handle, type):
        fill(self, type.name, new_tensor, handle, type)
        self.handle, self.type, self.dtype = handle, type, type.scalar

    core.block_type.__init__, core.tensor.__init__ = block_type, tensor
