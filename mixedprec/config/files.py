"""Reads and writes config files in protobuf's text, JSON and binary forms."""

import io
import os
import shutil
import uuid
from pathlib import Path

from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, Message

from mixedprec.config.errors import ConfigError, FieldError
from mixedprec.config.messages import Config, HloReducePrecisionOptions
from mixedprec.config.text import line_of, parse_text
from mixedprec.config.validation import FIRST_OWN_CONFIG_FIELD, checked, unknown_numbers

MAX_BYTES = 4 * 2**20
ENCODINGS = {
    ".txtpb": "text",
    ".pbtxt": "text",
    ".textproto": "text",
    ".json": "json",
    ".binpb": "binary",
    ".pb": "binary",
}


def read_config(path: Path) -> Config:
    """Reads and checks one file. Every error starts with the path, and the line where known."""
    try:
        with path.open("rb") as file:
            encoding = _encoding_of(path)
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from error
    _check_size(path, data)
    text = ""
    try:
        if encoding == "binary":
            config = _parse_binary(data)
        else:
            text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
            config = parse_text(text, is_json=encoding == "json")
        if not config.ListFields():
            raise FieldError("the file holds no rule and no setting.")
        return checked(config)
    except UnicodeDecodeError:
        raise ConfigError(
            f"{path}: not UTF-8 text. Save it as UTF-8, or name it .binpb if it is binary."
        ) from None
    except FieldError as error:
        line = line_of(error, text)
        raise ConfigError(f"{path}:{line}: {error}" if line else f"{path}: {error}") from None


def write_message(message: Message, path: Path) -> None:
    """Replaces the file in one step, so that no reader ever sees a part of it."""
    encoding = _encoding_of(path)
    if encoding == "binary":
        data = message.SerializeToString(deterministic=True)
    elif encoding == "json":
        data = f"{json_format.MessageToJson(message, preserving_proto_field_name=True)}\n".encode()
    else:
        data = text_format.MessageToString(message, as_utf8=True).encode()
    _check_size(path, data)

    target = path.resolve()  # Writes through a symbolic link rather than over it.
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)


def _encoding_of(path: Path) -> str:
    if path.suffix.lower() not in ENCODINGS:
        raise ConfigError(f"{path}: a config file's name must end in {', '.join(ENCODINGS)}.")
    return ENCODINGS[path.suffix.lower()]


def _check_size(path: Path, data: bytes) -> None:
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: over the limit of {MAX_BYTES >> 20} MiB for a config file.")


def _parse_binary(data: bytes) -> Config:
    """The wire format names no type, but a Config and a rule have no field number in common."""
    if not data:
        raise FieldError("the file is empty.")
    try:
        config = Config.FromString(data)
        if config.ListFields() or max(unknown_numbers(config)) >= FIRST_OWN_CONFIG_FIELD:
            return config
        rule = HloReducePrecisionOptions.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise FieldError(
            "not a binary protobuf, or a truncated one. If it is text, name it .txtpb or .json."
        ) from None
    if not rule.ListFields():
        return Config()
    return Config(hlo_reduce_precision_options=[rule])
