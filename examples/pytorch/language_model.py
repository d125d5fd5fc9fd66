"""A small transformer that predicts the next byte of a text, for the examples beside this file."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 32


def read_text(path: Path | None = None) -> tuple[Tensor, Tensor]:
    """Passages to train on, and others to validate on. The default text is the reference manual
    that comes with Python."""
    text = path.read_bytes() if path else "\n".join(dict.fromkeys(topics.values())).encode()
    words = torch.frombuffer(bytearray(b" ".join(text.split())), dtype=torch.uint8)
    passages = words.long().unfold(0, CONTEXT + 1, CONTEXT)
    held_out = torch.arange(len(passages)) % 50 == 0
    return passages[~held_out], passages[held_out]


class Transformer(nn.Module):
    def __init__(self, width: int = 64, depth: int = 2) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.bytes = nn.Embedding(256, width)
        self.places = nn.Embedding(CONTEXT, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, passages: Tensor) -> Tensor:
        """Returns the mean loss, in nats for each byte."""
        passages = passages.to(self.places.weight.device)
        hidden = self.bytes(passages[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, hidden.device, hidden.dtype)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return functional.cross_entropy(self.head(hidden).flatten(0, 1), passages[:, 1:].flatten())

    def fragments(self) -> list[nn.Module]:
        """One for each layer. The first has the embeddings too, and the last the head."""
        fragments = [nn.ModuleList([layer]) for layer in self.layers]
        fragments[0].extend([self.bytes, self.places])
        fragments[-1].append(self.head)
        return list(fragments)


def digest(tensors: Iterable[Tensor]) -> str:
    flat = torch.cat([tensor.detach().cpu().flatten() for tensor in tensors])
    return hashlib.sha256(flat.numpy().tobytes()).hexdigest()[:16]
