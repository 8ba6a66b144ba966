from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class CachingCompilerOptions(_message.Message):
    __slots__ = ("use_shortcut", "cache_capacity")
    USE_SHORTCUT_FIELD_NUMBER: _ClassVar[int]
    CACHE_CAPACITY_FIELD_NUMBER: _ClassVar[int]
    use_shortcut: bool
    cache_capacity: int
    def __init__(self, use_shortcut: bool = ..., cache_capacity: _Optional[int] = ...) -> None: ...
