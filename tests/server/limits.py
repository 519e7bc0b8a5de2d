"""For each limit, a request of any size, so that it can be tried at its value and just past it."""

import base64
import json

import PIL.Image

from tests import pictures

_QUOTE = {"type": "json", "value": {"type": "string", "format": "quote"}}


def _ask(inputs="a", **options):
    return {"inputs": inputs, "parameters": {"template": "raw", "max_new_tokens": 1} | options}


def _padded(size):
    return json.dumps(_ask()).encode().ljust(size)


def _nested(depth):
    return b'{"inputs": "a", "parameters": {"max_new_tokens": 1}, "x": %s}' % (
        b"[" * (depth - 1) + b"]" * (depth - 1)
    )


def many_rules(count):
    """A tree, so that only their number is large."""
    lines = ["root ::= r1"]
    for rule in range(1, count):
        children = [f"r{child}" for child in (2 * rule, 2 * rule + 1) if child < count]
        lines.append(f"r{rule} ::= " + " | ".join([f'"{rule}"', *children]))
    return "\n".join(lines)


def chain_of_rules(count):
    lines = [f'r{rule} ::= "a" r{rule + 1}' for rule in range(1, count - 1)]
    return "\n".join(["root ::= r1", *lines, f'r{count - 1} ::= "a"'])


def _deep_schema(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return {"type": "json", "value": schema}


def _image_of_bytes(size):
    return base64.b64encode(base64.b64decode(pictures.drawn("red")).ljust(size, b"\0")).decode()


def _image_of_pixels(count):
    """At least that many, in rows of 50."""
    return base64.b64encode(pictures.file_of(PIL.Image.new("1", (50, -(-count // 50))))).decode()


# Each makes the route and the body.
TEXT = {
    "max_body_bytes": lambda size: ("/", _padded(size)),
    "max_json_depth": lambda depth: ("/generate", _nested(depth)),
    "max_prompt_chars": lambda size: ("/", _ask("a" * size, truncate=4)),
    "max_inputs": lambda count: ("/", _ask(["a"] * count)),
    "max_n": lambda count: ("/", _ask(n=count)),
    "max_samples": lambda count: ("/", _ask(["a"] * (2 + count % 2), n=count // (2 + count % 2))),
    "max_new_tokens_limit": lambda count: ("/", _ask(max_new_tokens=count)),
    "max_time_limit": lambda seconds: ("/", _ask(max_time=seconds)),
    "max_stop_strings": lambda count: ("/", _ask(stop=[f"<{place}>" for place in range(count)])),
    "max_stop_chars": lambda size: ("/", _ask(stop="x" * size)),
    "max_grammar_bytes": lambda size: ("/", _ask(grammar='root ::= "a" #'.ljust(size, "x"))),
    "max_grammar_rules": lambda count: ("/", _ask(grammar=many_rules(count))),
    "max_grammar_depth": lambda depth: ("/", _ask(grammar=chain_of_rules(depth))),
    "max_schema_depth": lambda depth: ("/", _ask(grammar=_deep_schema(depth))),
    "max_quote_chars": lambda size: ("/", _ask(grammar=_QUOTE, quote_from=("a " * size)[:size])),
}
IMAGES = {
    "max_images": lambda count: ("/", _ask("<image>" * count, images=[pictures.drawn("red")] * count)),
    "max_image_bytes": lambda size: ("/", _ask("<image>", images=[_image_of_bytes(size)])),
    "max_image_pixels": lambda count: ("/", _ask("<image>", images=[_image_of_pixels(count)])),
}
PLAIN = _ask()
AMBIGUOUS = "root ::= e\ne ::= e e | [a-z ]"


def of_tokens(count):
    """Its prompt and its answer take `count` tokens together."""
    return "/v1/completions", {"prompt": [40] * (count - 1), "max_tokens": 1}


def slow_to_compile(size):
    return "/", _ask(grammar="root ::= " + '[ab]? "c"* ' * size)
