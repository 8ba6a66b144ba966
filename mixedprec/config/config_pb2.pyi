from mixedprec.config import compiler_options_pb2 as _compiler_options_pb2
from mixedprec.config import rules_pb2 as _rules_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Policy(_message.Message):
    __slots__ = ()
    class Value(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        DISABLED: _ClassVar[Policy.Value]
        AUTO: _ClassVar[Policy.Value]
        PERFORMANCE: _ClassVar[Policy.Value]
        ACCURACY: _ClassVar[Policy.Value]
    DISABLED: Policy.Value
    AUTO: Policy.Value
    PERFORMANCE: Policy.Value
    ACCURACY: Policy.Value
    def __init__(self) -> None: ...

class Backend(_message.Message):
    __slots__ = ()
    class Value(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        AUTO: _ClassVar[Backend.Value]
        CPU: _ClassVar[Backend.Value]
        CUDA: _ClassVar[Backend.Value]
        TPU: _ClassVar[Backend.Value]
    AUTO: Backend.Value
    CPU: Backend.Value
    CUDA: Backend.Value
    TPU: Backend.Value
    def __init__(self) -> None: ...

class Type(_message.Message):
    __slots__ = ()
    class Value(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        AUTO: _ClassVar[Type.Value]
        FP32: _ClassVar[Type.Value]
        BF16: _ClassVar[Type.Value]
        FP16: _ClassVar[Type.Value]
        FP8: _ClassVar[Type.Value]
        INT8: _ClassVar[Type.Value]
    AUTO: Type.Value
    FP32: Type.Value
    BF16: Type.Value
    FP16: Type.Value
    FP8: Type.Value
    INT8: Type.Value
    def __init__(self) -> None: ...

class Config(_message.Message):
    __slots__ = ("hlo_reduce_precision_options", "policy", "backend", "training_type", "inference_type", "caching_compiler_options")
    HLO_REDUCE_PRECISION_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    TRAINING_TYPE_FIELD_NUMBER: _ClassVar[int]
    INFERENCE_TYPE_FIELD_NUMBER: _ClassVar[int]
    CACHING_COMPILER_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    hlo_reduce_precision_options: _containers.RepeatedCompositeFieldContainer[_rules_pb2.HloReducePrecisionOptions]
    policy: Policy.Value
    backend: Backend.Value
    training_type: Type.Value
    inference_type: Type.Value
    caching_compiler_options: _compiler_options_pb2.CachingCompilerOptions
    def __init__(self, hlo_reduce_precision_options: _Optional[_Iterable[_Union[_rules_pb2.HloReducePrecisionOptions, _Mapping]]] = ..., policy: _Optional[_Union[Policy.Value, str]] = ..., backend: _Optional[_Union[Backend.Value, str]] = ..., training_type: _Optional[_Union[Type.Value, str]] = ..., inference_type: _Optional[_Union[Type.Value, str]] = ..., caching_compiler_options: _Optional[_Union[_compiler_options_pb2.CachingCompilerOptions, _Mapping]] = ...) -> None: ...
