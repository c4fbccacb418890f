"""A tokenizer that suits any processor, so that none has to be downloaded."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers import BatchEncoding, PreTrainedTokenizer

from fxpipe._torch.compat import tree_leaves

WORDS = [f"w{number}" for number in range(32)]
_FIRST_TOKENS = ["<pad>", "<s>", "</s>", "<unk>", *WORDS, "<image>"]
IMAGE_TOKEN_ID = _FIRST_TOKENS.index("<image>")
_ROLE = re.compile(r"(?!(?:pad|bos|eos|unk)_token)([a-z]\w*)_token(_id)?")


def random_words(count: int) -> str:
    return " ".join(WORDS[i] for i in torch.randint(len(WORDS), (count,)))


class _Token(str):
    """Some processors expect an `AddedToken`."""

    content = property(str)


class OpenTokenizer(PreTrainedTokenizer):
    """Numbers tokens as it meets them, and makes up any special token that it is asked for."""

    model_input_names = ["input_ids", "attention_mask"]  # noqa: RUF012

    def __init__(self, special: Mapping[str, Any]) -> None:
        """`special` has the text of those tokens that a processor spells in its own way."""
        self._special = special
        tokens = dict.fromkeys([*_FIRST_TOKENS, *tree_leaves(special)])
        self._ids = {token: i for i, token in enumerate(tokens)}
        super().__init__(pad_token="<pad>", bos_token="<s>", eos_token="</s>", unk_token="<unk>")

    def __getattr__(self, name: str) -> Any:
        if not (role := _ROLE.fullmatch(name)):
            return super().__getattr__(name)
        token = _Token(self._special.get(f"{role[1]}_token_id", f"<{role[1]}>"))
        return self._convert_token_to_id(token) if role[2] else token

    def __call__(self, text: Any, *args: Any, **kwargs: Any) -> BatchEncoding:
        """Adds the one method that some processors need of a tokenizer written in Rust."""
        encoding = super().__call__(text, *args, **kwargs)
        encoding.char_to_token = lambda row, place: len(self._tokenize(text[row][:place]))
        return encoding

    @property
    def vocab_size(self) -> int:
        return len(self._ids)

    def get_vocab(self) -> dict[str, int]:
        return dict(self._ids)

    def _add_tokens(self, new_tokens: Any, special_tokens: bool = False) -> int:
        return 0

    def _tokenize(self, text: str, **_: Any) -> list[str]:
        known = [re.escape(token) for token in self._ids if not token.isalnum()]
        tokens = re.findall("|".join([*known, r"<[^<>]+>|\[[A-Z_]+\]|w\d+|\n"]), text)
        # SentencePiece puts a space before such a token, and a processor may count on that.
        return ["<unk>", *tokens] if text.startswith("|") else tokens

    def _convert_token_to_id(self, token: str) -> int:
        return self._ids.setdefault(token, len(self._ids))

    def _convert_id_to_token(self, index: int) -> str:
        return list(self._ids)[index]
