"""A tiny Llama and its tokenizer, over the commonest words of Python's own library."""

import collections
import re

from common import source_code
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

_ALL = re.findall("[a-z]+", bytes(source_code(1).astype("uint8")).decode(errors="ignore"))
WORDS = [word for word, _ in collections.Counter(_ALL).most_common(62)]
TEXT = [word for word in _ALL if word in WORDS]


def tokenizer():
    numbers = {word: number for number, word in enumerate(["<pad>", "<end>", *WORDS])}
    words = Tokenizer(models.WordLevel(numbers, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def llama():
    set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    tokens = {"vocab_size": len(WORDS) + 2, "pad_token_id": 0, "eos_token_id": 1}
    return LlamaForCausalLM(LlamaConfig(num_attention_heads=2, **sizes, **tokens))


def phrases(count, length):
    return [" ".join(TEXT[start : start + length]) for start in range(0, count * length, length)]
