"""Sentence embeddings from all-MiniLM-L6-v2, run through ONNX Runtime."""

from collections.abc import Sequence

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation
from tqdm import tqdm

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCH = 64


class MiniLM:
    def __init__(self) -> None:
        tokenizer = Tokenizer.from_pretrained(REPOSITORY)
        tokenizer.padding, tokenizer.truncation = Padding(), Truncation(max_length=128)
        self.tokenizer = tokenizer.compile()
        self.session = onnxruntime.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"))

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Unit vectors, shaped (texts, 384)."""
        vectors = np.empty((len(texts), 384), np.float32)
        by_length = np.argsort([len(text) for text in texts])  # like lengths need little padding
        starts = range(0, len(texts), BATCH)
        for start in tqdm(starts, "embedding", disable=None if len(starts) > 1 else True):
            rows = by_length[start : start + BATCH]
            encoded = self.tokenizer.encode_batch([texts[row] for row in rows])
            tokens = np.array([e.ids for e in encoded])
            mask = np.array([e.attention_mask for e in encoded])
            inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens}
            vectors[rows] = (self.session.run(None, inputs)[0] * mask[:, :, None]).sum(1)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
