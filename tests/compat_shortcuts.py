"""Work that Dynamo and Triton's interpreter need not do in the tests. No result depends on it."""

import importlib.util


def skip_guard_timing():
    """For a log line, Dynamo flushes the processor's cache and times each new trace's guards."""
    from torch._dynamo import guards  # which imports Triton, so its mode must be set by now

    assert callable(guards.profile_guard_manager)
    guards.profile_guard_manager = lambda *arguments: 0.0


def remember_interpreter_types():
    """The interpreter describes each value's type anew, which takes longer than computing it."""
    if not importlib.util.find_spec("triton"):
        return
    from triton.language import core
    from triton.runtime import interpreter

    np_dtype, new_block, new_tensor = (
        interpreter._get_np_dtype,
        core.block_type.__init__,
        core.tensor.__init__,
    )
    np_dtypes, blocks, tensors = {}, {}, {}  # by Triton's name, which holds a block's shape

    def known_np_dtype(kind):
        if kind.name not in np_dtypes:
            np_dtypes[kind.name] = np_dtype(kind)
        return np_dtypes[kind.name]

    def known_block(self, element_ty, shape):
        sizes = shape.values if type(shape) is core.tuple else shape
        key = element_ty.name, type(shape), *[getattr(size, "value", size) for size in sizes]
        if key not in blocks:
            new_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        self.__dict__ = blocks[key].copy()

    def known_tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        self.__dict__ = tensors[type.name].copy()
        self.handle = handle

    interpreter._get_np_dtype = known_np_dtype
    core.block_type.__init__, core.tensor.__init__ = known_block, known_tensor
