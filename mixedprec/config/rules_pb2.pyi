from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class HloReducePrecisionOptions(_message.Message):
    __slots__ = ("location", "exponent_bits", "mantissa_bits", "opcodes_to_suffix", "opname_substrings_to_suffix", "opcodes", "format", "rounding", "overflow", "scaling", "block_size", "gradient_format", "opname_regex", "exclude_opname_substrings", "phase", "optional")
    class Location(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        OP_INPUTS: _ClassVar[HloReducePrecisionOptions.Location]
        OP_OUTPUTS: _ClassVar[HloReducePrecisionOptions.Location]
        UNFUSED_OP_OUTPUTS: _ClassVar[HloReducePrecisionOptions.Location]
        FUSION_INPUTS_BY_CONTENT: _ClassVar[HloReducePrecisionOptions.Location]
        FUSION_OUTPUTS_BY_CONTENT: _ClassVar[HloReducePrecisionOptions.Location]
    OP_INPUTS: HloReducePrecisionOptions.Location
    OP_OUTPUTS: HloReducePrecisionOptions.Location
    UNFUSED_OP_OUTPUTS: HloReducePrecisionOptions.Location
    FUSION_INPUTS_BY_CONTENT: HloReducePrecisionOptions.Location
    FUSION_OUTPUTS_BY_CONTENT: HloReducePrecisionOptions.Location
    class Rounding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NEAREST_EVEN: _ClassVar[HloReducePrecisionOptions.Rounding]
        NEAREST_AWAY: _ClassVar[HloReducePrecisionOptions.Rounding]
        TOWARD_ZERO: _ClassVar[HloReducePrecisionOptions.Rounding]
        UP: _ClassVar[HloReducePrecisionOptions.Rounding]
        DOWN: _ClassVar[HloReducePrecisionOptions.Rounding]
        ODD: _ClassVar[HloReducePrecisionOptions.Rounding]
        STOCHASTIC: _ClassVar[HloReducePrecisionOptions.Rounding]
    NEAREST_EVEN: HloReducePrecisionOptions.Rounding
    NEAREST_AWAY: HloReducePrecisionOptions.Rounding
    TOWARD_ZERO: HloReducePrecisionOptions.Rounding
    UP: HloReducePrecisionOptions.Rounding
    DOWN: HloReducePrecisionOptions.Rounding
    ODD: HloReducePrecisionOptions.Rounding
    STOCHASTIC: HloReducePrecisionOptions.Rounding
    class Overflow(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FORMAT_DEFAULT: _ClassVar[HloReducePrecisionOptions.Overflow]
        SATURATE: _ClassVar[HloReducePrecisionOptions.Overflow]
    FORMAT_DEFAULT: HloReducePrecisionOptions.Overflow
    SATURATE: HloReducePrecisionOptions.Overflow
    class Scaling(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NONE: _ClassVar[HloReducePrecisionOptions.Scaling]
        TENSOR: _ClassVar[HloReducePrecisionOptions.Scaling]
        CHANNEL: _ClassVar[HloReducePrecisionOptions.Scaling]
        BLOCK: _ClassVar[HloReducePrecisionOptions.Scaling]
    NONE: HloReducePrecisionOptions.Scaling
    TENSOR: HloReducePrecisionOptions.Scaling
    CHANNEL: HloReducePrecisionOptions.Scaling
    BLOCK: HloReducePrecisionOptions.Scaling
    class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        BOTH: _ClassVar[HloReducePrecisionOptions.Phase]
        FORWARD: _ClassVar[HloReducePrecisionOptions.Phase]
        BACKWARD: _ClassVar[HloReducePrecisionOptions.Phase]
    BOTH: HloReducePrecisionOptions.Phase
    FORWARD: HloReducePrecisionOptions.Phase
    BACKWARD: HloReducePrecisionOptions.Phase
    LOCATION_FIELD_NUMBER: _ClassVar[int]
    EXPONENT_BITS_FIELD_NUMBER: _ClassVar[int]
    MANTISSA_BITS_FIELD_NUMBER: _ClassVar[int]
    OPCODES_TO_SUFFIX_FIELD_NUMBER: _ClassVar[int]
    OPNAME_SUBSTRINGS_TO_SUFFIX_FIELD_NUMBER: _ClassVar[int]
    OPCODES_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    ROUNDING_FIELD_NUMBER: _ClassVar[int]
    OVERFLOW_FIELD_NUMBER: _ClassVar[int]
    SCALING_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_FORMAT_FIELD_NUMBER: _ClassVar[int]
    OPNAME_REGEX_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_OPNAME_SUBSTRINGS_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    OPTIONAL_FIELD_NUMBER: _ClassVar[int]
    location: HloReducePrecisionOptions.Location
    exponent_bits: int
    mantissa_bits: int
    opcodes_to_suffix: _containers.RepeatedScalarFieldContainer[int]
    opname_substrings_to_suffix: _containers.RepeatedScalarFieldContainer[str]
    opcodes: _containers.RepeatedScalarFieldContainer[str]
    format: str
    rounding: HloReducePrecisionOptions.Rounding
    overflow: HloReducePrecisionOptions.Overflow
    scaling: HloReducePrecisionOptions.Scaling
    block_size: int
    gradient_format: str
    opname_regex: str
    exclude_opname_substrings: _containers.RepeatedScalarFieldContainer[str]
    phase: HloReducePrecisionOptions.Phase
    optional: bool
    def __init__(self, location: _Optional[_Union[HloReducePrecisionOptions.Location, str]] = ..., exponent_bits: _Optional[int] = ..., mantissa_bits: _Optional[int] = ..., opcodes_to_suffix: _Optional[_Iterable[int]] = ..., opname_substrings_to_suffix: _Optional[_Iterable[str]] = ..., opcodes: _Optional[_Iterable[str]] = ..., format: _Optional[str] = ..., rounding: _Optional[_Union[HloReducePrecisionOptions.Rounding, str]] = ..., overflow: _Optional[_Union[HloReducePrecisionOptions.Overflow, str]] = ..., scaling: _Optional[_Union[HloReducePrecisionOptions.Scaling, str]] = ..., block_size: _Optional[int] = ..., gradient_format: _Optional[str] = ..., opname_regex: _Optional[str] = ..., exclude_opname_substrings: _Optional[_Iterable[str]] = ..., phase: _Optional[_Union[HloReducePrecisionOptions.Phase, str]] = ..., optional: bool = ...) -> None: ...
