"""Custom ops take no Python objects, so an integer stands for a group."""

import gc
import weakref

import torch

from ..errors import DistGemmError
from ..runtime.group import Group

_groups: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()


def handle_of(group: Group) -> int:
    if not torch.compiler.is_compiling():
        _groups[id(group)] = group
    return id(group)


def group_of(handle: int) -> Group:
    if handle not in _groups:
        # torch.compile runs no side effects as it traces, so it cannot have recorded the group.
        _groups.update({id(found): found for found in gc.get_objects() if type(found) is Group})
    if (group := _groups.get(handle)) is None:
        raise DistGemmError("the group of this operation no longer exists in this process")
    return group
