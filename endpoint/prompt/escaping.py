"""Text to token ids, in a way that keeps a caller's control tokens as plain text.

`escape` puts a mark inside each control token of a caller's text, so the tokenizer does not find the token.
Marked text goes to a twin of the tokenizer that drops the marks once it has looked for control tokens.
Unmarked text goes to the tokenizer as it is.
"""

import copy
import json
import re
import threading
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from endpoint.errors import RequestError

# Unicode noncharacters. A caller who sends them gains nothing: they can only hide a token.
_MARK = "\ufdd0\ufdef\ufdd1"
# Templates look for these in earlier replies, and they open no turn.
_REASONING_TAG = re.compile(r"</?think(ing)?>|\[/?THINK\]")
_DELETION = re.compile(r"""replace\(\s*(['"])([^'"]+)\1\s*,\s*(?:''|"")""")


def unescape(text: str) -> str:
    return text.replace(_MARK, "")


def hidden(token: str) -> str:
    """Text that reads as `token`, and in which no search for that finds it."""
    return token[:1] + _MARK + token[1:]


def is_escaped(text: str) -> bool:
    return _MARK in text


class Encoder:
    """Thread-safe: it owns its tokenizers and never changes their options."""

    def __init__(self, tokenizer: Any, template_source: str) -> None:
        self.tokenizer = copy.deepcopy(tokenizer)
        self._backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
        added = self.tokenizer.added_tokens_decoder.values()
        self.added = frozenset(token.content for token in added)
        self._controls = {
            *self.tokenizer.all_special_tokens,
            *(
                token.content
                for token in added
                if token.special or _is_markup(token.content, template_source)
            ),
        }
        names = [name for name in self._controls if len(name.strip()) > 1]
        self._control = re.compile(_any_of(names))
        # Matches only the first character, so that overlapping tokens are all broken.
        self._inside_control = re.compile(f"(?=(?:{self._control.pattern}))[\\s\\S]")
        self._initials = {ord(name[0]): name[0] + _MARK for name in names}
        self._deleted = [found[2] for found in _DELETION.finditer(template_source)]
        self._normalizer = getattr(self._backend, "normalizer", None)
        self._lock = threading.Lock()
        self.opening, self.closing = self._added_around_text()

    def escape(self, text: str) -> str:
        if self._joins_a_control(text):
            return text.translate(self._initials)
        escaped = self._inside_control.sub(rf"\g<0>{_MARK}", text)
        # Normalizing can turn a look-alike into a control token. The twin does not match those.
        if self._normalizer is not None and self._control.search(self._normalizer.normalize_str(escaped)):
            return hidden(escaped)
        return escaped

    def escape_all(self, value: Any) -> Any:
        """Every string of a JSON value, keys included."""
        if isinstance(value, str):
            return self.escape(value)
        if isinstance(value, Mapping):
            return {self.escape_all(key): self.escape_all(part) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape_all(part) for part in value]
        return value

    def encode(self, text: str) -> list[int]:
        """Adds no token of its own."""
        backend = self.twin.backend_tokenizer if is_escaped(text) else self._backend
        if backend is None:
            with self._lock:
                return self.tokenizer.encode(text, add_special_tokens=False)
        # Unlike `encode`, this lets other threads run meanwhile.
        return backend.encode_batch([text], add_special_tokens=False)[0].ids

    @cached_property
    def twin(self) -> Any:
        """The tokenizer for escaped text."""
        if self._backend is None:
            reason = "holds a control token, which this model's tokenizer cannot keep as text; remove it"
            raise RequestError("messages", reason)
        spec = json.loads(self._backend.to_str())
        unmark = {"type": "Replace", "pattern": {"String": _MARK}, "content": ""}
        spec["normalizer"] = {
            "type": "Sequence",
            "normalizers": [unmark, *filter(None, [spec["normalizer"]])],
        }
        for token in spec["added_tokens"]:
            token["normalized"] &= token["content"] not in self._controls
        _make_unreachable(spec, self._controls, self._inside_control.pattern)
        twin = copy.copy(self.tokenizer)
        twin._tokenizer = Tokenizer.from_str(json.dumps(spec))
        return twin

    def _joins_a_control(self, text: str) -> bool:
        """A template that deletes a switch such as /no_think joins the text on its two sides."""
        for switch in self._deleted:
            if switch in text and self._control.search(text := text.replace(switch, "")):
                return True
        return False

    def _added_around_text(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer itself puts before and after a text, such as BOS."""
        bare = self.tokenizer.encode("a", add_special_tokens=False)
        full = self.tokenizer.encode("a", add_special_tokens=True)
        start = next((i for i in range(len(full)) if full[i : i + len(bare)] == bare), len(full))
        return full[:start], full[start + len(bare) :]


def _is_markup(token: str, template_source: str) -> bool:
    """Some tokenizers do not flag their turn or tool markers as special."""
    bracketed = re.fullmatch(r"<.+>|\[.+\]", token) is not None
    named = token in template_source or re.fullmatch(r"</?tool_(call|response)>", token) is not None
    return bracketed and named and not _REASONING_TAG.fullmatch(token)


def _any_of(names: list[str]) -> str:
    """A pattern that shares prefixes, since a vocabulary can have thousands of control tokens."""
    if not names:
        return "(?!)"
    if "" in names:
        return ""
    if len(names) == 1:
        return re.escape(names[0])
    rests: dict[str, list[str]] = {}
    for name in names:
        rests.setdefault(name[0], []).append(name[1:])
    return "(?:" + "|".join(re.escape(first) + _any_of(rest) for first, rest in rests.items()) + ")"


def _make_unreachable(spec: dict[str, Any], controls: set[str], inside_control: str) -> None:
    """A vocabulary may also list a control token as an ordinary piece, which plain text would then reach."""
    model = spec["model"]
    if model["type"] == "Unigram":
        # No piece spans a split. A low score would not do, since an unknown character scores lower still.
        split = {
            "type": "Split",
            "pattern": {"Regex": inside_control},
            "behavior": "MergedWithPrevious",
            "invert": False,
        }
        steps = [*filter(None, [spec["pre_tokenizer"]]), split]
        spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    elif model["type"] == "BPE":
        model["merges"] = [pair for pair in model["merges"] if "".join(pair) not in controls]
        if not controls.isdisjoint(model["vocab"]):
            model["ignore_merges"] = False
