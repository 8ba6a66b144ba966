"""Reads text-format and JSON configs, and finds the line that an error belongs to."""

import json
import re
from collections.abc import Iterator
from typing import Any

from google.protobuf import json_format, text_format

from mixedprec.config.errors import FieldError, suggestion
from mixedprec.config.messages import CachingCompilerOptions, Config, HloReducePrecisionOptions

_TOKEN = re.compile(
    r"""(?P<comment>(?:\#|//)[^\n]*|/\*[^*]*+(?:\*(?!/)[^*]*+)*+(?P<closed>\*/)?)
        | "(?:[^"\\\n]|\\.)*+"? | '(?:[^'\\\n]|\\.)*+'? | [\w.+-]+ | [{}<>]""",
    re.VERBOSE,
)
_MESSAGES = {
    message.DESCRIPTOR.name: message.DESCRIPTOR
    for message in (Config, HloReducePrecisionOptions, CachingCompilerOptions)
}
# Every field, by both of the names that JSON allows. No two messages share a name.
_FIELDS: dict[str, Any] = {
    name: field
    for message in _MESSAGES.values()
    for field in message.fields
    for name in (field.name, field.json_name)
}
_UNKNOWN_FIELD = re.compile(r'"mixedprec\.(\w+)" has no field named "([^"]*)"')
_UNKNOWN_VALUE = re.compile(
    r'Enum type "(?P<type>[\w.]+)" has no value named (?P<value>\S*)\.'
    r"|Invalid enum value (?P<json_value>.*?) for enum type (?P<json_type>[\w.]*\w)"
)


class TextError(FieldError):
    """An error whose line is already known."""

    def __init__(self, message: str, line: int | None):
        super().__init__(message)
        self.line = line


def parse_text(text: str, *, is_json: bool) -> Config:
    """Parses a Config, or one bare rule, without checking its values."""
    text = _TOKEN.sub(_blank_comment, text)
    if not text.strip():
        raise FieldError("the file is empty, or holds only comments.")
    config = Config()
    message = config.hlo_reduce_precision_options.add() if _is_bare_rule(text) else config
    try:
        if is_json:
            if not isinstance(json.loads(text), dict):
                raise FieldError("a JSON config is one object, {...}.")
            json_format.Parse(text, message)
        else:
            text_format.Parse(text, message)
    except json.JSONDecodeError as error:
        cut_short = " The file may be truncated." if not text[error.pos :].strip() else ""
        raise TextError(f"invalid JSON: {error.msg}.{cut_short}", error.lineno) from None
    except RecursionError:
        raise FieldError("it is nested too deeply to be a config.") from None
    except (text_format.ParseError, json_format.ParseError) as error:
        raise _explain(error, text) from None
    return config


def line_of(error: FieldError, text: str) -> int | None:
    """The line of the value that an error blames; else of its field; else of its rule."""
    if isinstance(error, TextError):
        return error.line
    tokens = [(word, at) for word, at, rule in _tokens(text) if error.rule in (None, rule)]
    starts = [at for word, at in tokens if word in _FIELDS and _FIELDS[word].name == error.field]
    after = starts[0] if starts else 0
    values = [at for word, at in tokens if error.value and word == error.value and at >= after]
    rule_start = [at for _, at in tokens[:1] if error.rule is not None]
    found = values or starts or rule_start
    return text.count("\n", 0, found[0]) + 1 if found else None


def _blank_comment(token: re.Match[str]) -> str:
    """Removes a comment but not its line ends. An unclosed one stays, to be refused."""
    comment = token["comment"]
    if comment is None or (comment.startswith("/*") and not token["closed"]):
        return token[0]
    return " " + "\n" * comment.count("\n")


def _words(text: str) -> Iterator[tuple[str, int]]:
    for token in _TOKEN.finditer(text):
        if not token["comment"]:
            yield token[0].strip("\"'"), token.start()


def _tokens(text: str) -> Iterator[tuple[str, int, int | None]]:
    """Yields each word with its offset and the index of the rule that it stands in."""
    bare = _is_bare_rule(text)
    count, in_list, rule = 0, False, None
    for word, offset in _words(text):
        if rule is None and word in _FIELDS:
            in_list = _FIELDS[word].name == "hlo_reduce_precision_options"
        elif in_list and word in ("{", "<"):
            rule, count = count, count + 1
        yield word, offset, 0 if bare else rule
        if word in ("}", ">"):
            rule = None


def _is_bare_rule(text: str) -> bool:
    """Whether the first field name that we know is a rule's, outside any nested message."""
    depth = -1 if text.lstrip().startswith("{") else 0
    for word, _ in _words(text):
        depth += (word in ("{", "<")) - (word in ("}", ">"))
        if depth == 0 and word in _FIELDS:
            return _FIELDS[word].containing_type is HloReducePrecisionOptions.DESCRIPTOR
    return False


def _explain(error: text_format.ParseError | json_format.ParseError, text: str) -> FieldError:
    """Rewords protobuf's error, with the nearest valid name."""
    message = re.sub(r"^\d+:\d+ : ", "", str(error).partition("\n")[0])
    field = value = ""
    if unknown := _UNKNOWN_FIELD.search(message):
        value = unknown[2]
        message = _unknown_field(value, unknown[1])
    elif unknown := _UNKNOWN_VALUE.search(message):
        value = unknown["value"] or unknown["json_value"] or ""
        pool = Config.DESCRIPTOR.file.pool
        names = list(
            pool.FindEnumTypeByName(unknown["type"] or unknown["json_type"]).values_by_name
        )
        hint = suggestion(value.strip("\"'").upper(), names)
        message = f"unknown value {value!r}.{hint} The choices are {', '.join(names)}."
    elif place := re.search(r"\[(\d+)\]\.(\w+)\W*$", message):  # JSON's path to a rule's field.
        if place[2] in _FIELDS:
            return FieldError(message, _FIELDS[place[2]].name, rule=int(place[1]))
    elif failed := re.search(r"Failed to parse (\w+) field: (?!Failed)", message):
        field = _FIELDS[failed[1]].name if failed[1] in _FIELDS else ""
        message = message[failed.start() :]
    elif re.search(r'Expected "[}>\]]"', message) or _has_open_message(text):
        message += " A bracket is still open: the file may be truncated."
    elif "Expected string" in message:
        message += ' Names go in quotes, as in opcodes: "dot".'
    if isinstance(error, text_format.ParseError) and error.GetLine():
        return TextError(message, error.GetLine())
    return FieldError(message, field, value)


def _has_open_message(text: str) -> bool:
    return sum((word == "{") - (word == "}") for word, _ in _words(text)) > 0


def _unknown_field(name: str, message_name: str) -> str:
    if name in _FIELDS and (owner := _FIELDS[name].containing_type.name) != message_name:
        blocks = {
            "Config": "at the top level, with each rule in hlo_reduce_precision_options { ... }",
            "HloReducePrecisionOptions": "inside hlo_reduce_precision_options { ... }",
            "CachingCompilerOptions": "inside caching_compiler_options { ... }",
        }
        return f"the field {name!r} belongs {blocks[owner]}."
    names = list(_MESSAGES[message_name].fields_by_name)
    if message_name == "Config":  # Or a bare rule, if no name in the file is spelt right.
        names += HloReducePrecisionOptions.DESCRIPTOR.fields_by_name
    return f"unknown field {name!r}.{suggestion(name, names)}"
