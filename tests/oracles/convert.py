"""Runs llama.cpp's converter on several models, in one process.

    convert.py LLAMA_CPP FOLDER... [-- ITS FLAGS]

Each folder gets a FOLDER.gguf beside it. The converter knows only published tokenizers, so it is
told how ours splits text. Nothing here imports Paradraft.
"""

import runpy
import sys
from itertools import takewhile
from unittest.mock import patch

import transformers

source, *arguments = sys.argv[1:]
folders = list(takewhile("--".__ne__, arguments))
sys.path.insert(0, source)
converter = runpy.run_path(f"{source}/convert_hf_to_gguf.py")
find_class = converter["get_model_class"]


def set_vocab(model):
    with patch.object(type(model), "get_vocab_base_pre", return_value="smollm"):
        model._set_vocab_gpt2()


def with_our_tokenizer(*arguments, **options):
    (kind := find_class(*arguments, **options)).set_vocab = set_vocab
    sys.modules["conversion.llama"].LlamaModel.set_vocab = set_vocab  # which Mistral's call
    return kind


transformers.AutoTokenizer.from_pretrained = transformers.PreTrainedTokenizerFast.from_pretrained
find_class("LlamaForCausalLM")
converter["main"].__globals__["get_model_class"] = with_our_tokenizer
for folder in folders:
    sys.argv = ["", folder, "--outfile", f"{folder}.gguf", *arguments[len(folders) + 1 :]]
    converter["main"]()
