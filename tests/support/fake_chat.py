"""A chat that answers by a rule, and an encoder that counts words: no model is loaded."""

import re
import zlib

import numpy as np

from rag_circuits.models.chat import Reply


class RuleChat:
    "`rule` turns a request into the reply's text."

    def __init__(self, rule, name="rule"):
        self.rule, self.asked = rule, []
        self.identity = {"model": name, "dtype": "none", "device": "cpu"}

    def complete(self, requests):
        for number, request in enumerate(requests):
            self.asked.append(request)
            reply = self.rule(request)
            yield number, reply if isinstance(reply, Reply) else Reply(reply)


class WordEncoder:
    name = "words"

    def __init__(self):
        self.texts = 0

    def __call__(self, texts):
        self.texts += len(texts)
        vectors = np.zeros((len(texts), 4096), np.float32)
        for row, text in zip(vectors, texts, strict=True):
            row[[zlib.crc32(word.encode()) % 4096 for word in re.findall(r"\w+", text.lower())]] = 1
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9)
