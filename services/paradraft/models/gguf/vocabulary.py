"""A GGUF's tokenizer. It names its way of splitting text, so the ways are listed here."""

from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.models.gguf.config import within


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each splits what the one before it leaves
    keeps_known_words: bool = False  # even where the merges would not reach them
    adds_bos: bool = False  # unless the file says


_SUFFIX, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _SIGNS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT_2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_GPT_4 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN = _GPT_4.replace("{1,3}", "")
_QWEN_3_5 = _QWEN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_TEKKEN = rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_GPT_4O = rf"(?:{_WORDS}){_SUFFIX}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 mpt olmo": _Splitting((_GPT_2,)),
        "smollm starcoder refact command-r minerva-7b": _Splitting((r"\p{N}", _GPT_2)),
        "llama-bpe llama3 llama-v3 falcon3": _Splitting((_GPT_4,), True, True),
        "smaug-bpe": _Splitting((_GPT_4,), True),  # as SmolLM3's own does, though not llama.cpp
        "dbrx": _Splitting((_GPT_4,)),
        "qwen2 deepseek-r1-qwen megrez": _Splitting((_QWEN,)),
        "qwen35": _Splitting((_QWEN_3_5,)),
        "tekken pixtral": _Splitting((_TEKKEN,), True, True),
        "gpt-4o llama4": _Splitting((_GPT_4O,)),
        "deepseek-coder": _Splitting(_DEEPSEEK_CODER),
    }.items()
    for name in names.split()
}
# A file has room for few end tokens, so llama.cpp knows others by their text.
_END_TEXTS = {
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<EOT>"),
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
    *("<eos>", "<turn|>", "<|tool_response>"),
}
_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_KEEP_SPACE_IN_PHI = ("<unk>", "<s>", "<|endoftext|>")  # its other marks swallow the space after
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_SPACE = "\u2581"  # as SentencePiece writes it


class Vocabulary:
    def __init__(self, keys: Json, owner: str) -> None:
        self._keys, self._owner = within(keys, "tokenizer.ggml."), owner
        self.tokens: list[str] = self._require("tokens")
        self._types = self._keys.get("token_type") or [TokenType.NORMAL] * len(self.tokens)
        self._is_sentencepiece = self._keys.get("model") in ("llama", "gemma4")
        self._strips = self._is_sentencepiece and keys.get("general.architecture") == "phi3"
        usual = {"unknown": 0, "bos": 1, "eos": 2} if self._keys.get("model") == "llama" else {}
        named = {name: self._keys.get(f"{name}_token_id", -1) for name in (*_NAMES, "eot", "eom")}
        ids = range(len(self.tokens))
        self._ids: dict[str, int] = usual | {name: n for name, n in named.items() if n in ids}
        if len(self._types) != len(self.tokens):
            raise UserError(f"{owner} has {len(self.tokens)} tokens, but not as many token types.")
        # Some converters mistyped them. But </s> is an ordinary word of Qwen's.
        self._types = [
            TokenType.CONTROL if text in _END_TEXTS and text != "</s>" else kind
            for text, kind in zip(self.tokens, self._types, strict=True)
        ]

    @property
    def named_tokens(self) -> dict[str, str]:
        return {_NAMES[name]: self.tokens[id_] for name, id_ in self._ids.items() if name in _NAMES}

    @property
    def eos_tokens(self) -> frozenset[int]:
        named = [self._ids[name] for name in ("eos", "eot", "eom") if name in self._ids]
        by_text = (id_ for id_, text in enumerate(self.tokens) if text in _END_TEXTS)
        return frozenset(named + [id_ for id_ in by_text if self._types[id_] != TokenType.NORMAL])

    def build_tokenizer(self) -> Tokenizer:
        if self._keys.get("model") not in ("gpt2", "llama", "gemma4"):
            raise self._refusal("model", "gpt2, llama and gemma4")
        if self._keys.get("normalizer.lowercase"):
            raise self._refusal("normalizer.lowercase", "tokenizers that keep the case")
        typed = [*zip(self.tokens, self._types, strict=True)]
        ids = {text: id_ for id_, (text, kind) in enumerate(typed) if kind != TokenType.UNUSED}
        codec, adds_bos = (self._of_pieces if self._is_sentencepiece else self._of_bytes)(ids)
        whole = (*_SPECIAL, TokenType.USER_DEFINED)
        codec.add_tokens([self._as_added(text, kind) for text, kind in typed if kind in whole])
        before = ["bos"] if self._keys.get("add_bos_token", adds_bos) else []
        after = ["eos"] if self._keys.get("add_eos_token") else []
        marks = [{"id": n, "ids": [self._ids[n]], "tokens": [n]} for n in before + after]
        codec.post_processor = TemplateProcessing([*before, "$A", *after], special_tokens=marks)
        return codec

    def _as_added(self, text: str, kind: int) -> AddedToken:
        strips = self._strips and text not in _KEEP_SPACE_IN_PHI
        return AddedToken(text, special=kind in _SPECIAL, normalized=False, rstrip=strips)

    def _of_bytes(self, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
        if "pre" not in self._keys:
            raise UserError(
                f"{self._owner} is too old to say how it splits text. Get a newer file."
            )
        if not (splitting := _SPLITTINGS.get(str(self._keys["pre"]))):
            raise self._refusal("pre", ", ".join(sorted(_SPLITTINGS)))
        codec = Tokenizer(BPE(ids, self._read_merges(), ignore_merges=splitting.keeps_known_words))
        splits = [pre_tokenizers.Split(Regex(one), "isolated") for one in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        codec.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        codec.decoder = decoders.ByteLevel()
        if self._keys.get("normalizer.nfc"):
            codec.normalizer = normalizers.NFC()
        return codec, splitting.adds_bos

    def _of_pieces(self, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
        is_listed = self._keys["model"] == "gemma4"
        merges = self._read_merges() if is_listed else self._derive_merges(ids)
        unknown = self.named_tokens.get("unk_token")
        codec = Tokenizer(BPE(ids, merges, unk_token=unknown, byte_fallback=True))
        adds_space = bool(self._keys.get("add_space_prefix", True))
        codec.normalizer = normalizers.Sequence(
            [normalizers.Prepend(_SPACE)] * adds_space + [normalizers.Replace(" ", _SPACE)]
        )
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        codec.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * adds_space)
        return codec, True

    def _read_merges(self) -> list[tuple[str, str]]:
        return [tuple(merge.split(" ")) for merge in self._require("merges")]

    def _derive_merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the piece with the best score."""
        scores = self._require("scores")
        pieces = [text for text, id_ in ids.items() if self._types[id_] == TokenType.NORMAL]
        return [
            (piece[:cut], piece[cut:])
            for piece in sorted(pieces, key=lambda piece: -scores[ids[piece]])
            for cut in range(1, len(piece))
            if piece[:cut] in ids and piece[cut:] in ids
        ]

    def _require(self, name: str) -> list[Any]:
        if not isinstance(found := self._keys.get(name), list):
            raise UserError(f"{self._owner} lacks the list tokenizer.ggml.{name}.")
        return found

    def _refusal(self, name: str, supported: str) -> UserError:
        return UserError(
            f"{self._owner} has the tokenizer.ggml.{name} {self._keys.get(name)!r}, "
            f"which is not supported. These are: {supported}."
        )
