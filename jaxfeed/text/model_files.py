"""Reads a tokenizer and its chat templates from a model's files, as `transformers` does."""

import json
import pathlib
from collections.abc import Iterator
from typing import Any

from jaxfeed import extras
from jaxfeed.errors import DataError, SpecError
from jaxfeed.text.messages import without_nulls

_MORE_TOKENS = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class ModelFiles:
    """A folder, a `tokenizer.json` in one, or a model on the Hugging Face Hub."""

    def __init__(self, name: str) -> None:
        path = pathlib.Path(name).expanduser()
        self._tokenizer_file = path if path.is_file() else None
        self._name, self._folder = name, path.parent if path.is_file() else path
        if not self._folder.is_dir() and (
            name.startswith(("/", ".", "~")) or name.endswith(".json")
        ):
            raise FileNotFoundError(f"There is no tokenizer at {name!r}. Check the path.")

    def _file(self, name: str) -> pathlib.Path | None:
        if self._folder.is_dir():
            return self._folder / name if (self._folder / name).is_file() else None
        hub = extras.load("huggingface_hub", "text", "Loading a tokenizer by its name")
        try:
            return pathlib.Path(hub.hf_hub_download(self._name, name))
        except hub.errors.LocalEntryNotFoundError:  # the Hub cannot be reached
            if name == "tokenizer.json":
                raise
        except hub.errors.EntryNotFoundError:
            pass
        return None

    def _json(self, name: str) -> dict[str, Any]:
        if (path := self._file(name)) is None:
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise DataError(f"{str(path)!r} is not a JSON object ({error}). Mend it.") from None

    def tokenizer(self) -> Any:
        """Returns the `tokenizers.Tokenizer` that `tokenizer.json` holds."""
        tokenizers = extras.load("tokenizers", "text", "Loading a tokenizer by its name")
        if (found := self._tokenizer_file or self._file("tokenizer.json")) is None:
            raise SpecError(
                f"{self._name!r} has no tokenizer.json. Load its tokenizer, and pass that."
            )
        try:
            return tokenizers.Tokenizer.from_file(str(found))
        except Exception as error:  # the library raises plain Exceptions
            raise DataError(f"{str(found)!r} is not a tokenizer.json ({error}).") from None

    def config(self) -> dict[str, Any]:
        """Returns `tokenizer_config.json`, with what the older files beside it add."""
        config = self._json("tokenizer_config.json")
        if "added_tokens_decoder" in config:
            return self._json("special_tokens_map.json") | without_nulls(config)
        config |= self._json("special_tokens_map.json")
        special = set(map(_spelling, _special_tokens(config)))
        added = self._json("added_tokens.json").items()
        config["added_tokens_decoder"] = {
            n: {"content": s, "special": s in special} for s, n in added
        }
        return config

    def templates(self, config: dict[str, Any]) -> Any:
        """Returns the chat templates by name. Files of their own win over the config."""
        folder = "additional_chat_templates"
        names = {path.stem for path in (self._folder / folder).glob("*.jinja")} | {"tool_use"}
        files = {name: self._file(f"{folder}/{name}.jinja") for name in sorted(names)}
        files["default"] = self._file("chat_template.jinja")
        found = {name: path.read_text("utf-8-sig") for name, path in files.items() if path}
        return (
            found
            or config.get("chat_template")
            or self._json("chat_template.json").get("chat_template")
        )

    def stop_ids(self) -> list[int]:
        """Returns the tokens at which the model's generation ends."""
        ids = self._json("generation_config.json").get("eos_token_id")
        return [each for each in (ids if isinstance(ids, list) else [ids]) if type(each) is int]


def _spelling(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Returns the special tokens that a template may use, such as `bos_token`."""
    extra = config.get("extra_special_tokens")
    return {
        key: _spelling(value)
        for key, value in (config | (extra if isinstance(extra, dict) else {})).items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }


def _special_tokens(config: dict[str, Any]) -> Iterator[Any]:
    yield from named_tokens(config).values()
    for key in _MORE_TOKENS:
        yield from config[key] if isinstance(config.get(key), list) else ()


def add_tokens(tokenizer: Any, known: set[str], config: dict[str, Any]) -> dict[str, int]:
    """Adds the tokens that only the config has, and returns the ids that it promises for them."""
    from tokenizers import AddedToken

    numbered = sorted((int(n), each) for n, each in config["added_tokens_decoder"].items())
    special = [{"content": _spelling(each), "special": True} for each in _special_tokens(config)]
    tokens = {each["content"]: each for _, each in numbered}
    tokens |= {each["content"]: each for each in special if each["content"] not in tokens}
    for text, token in tokens.items():
        if text and text not in known:
            flags = {flag: token[flag] for flag in _FLAGS if flag in token}
            tokenizer.add_tokens([AddedToken(text, **flags)])
    return {each["content"]: n for n, each in numbered if each["content"] not in known}
