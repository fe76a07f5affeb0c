"""The encoder-decoders: ours, around any mixers, and ConvS2S."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from translution.layers.core.cache import Cache
from translution.layers.cross import CrossAttention, KeepingLinear, MultiStepAttention, Source
from translution.layers.registry import build_mixer
from translution.layers.rivals.convolutions import ConvS2S
from translution.models.block import Block, make_norm
from translution.models.config import Seq2SeqConfig
from translution.models.families.beams import Decoding, beam_search
from translution.models.families.generation import evaluating
from translution.models.families.text import TextModel
from translution.ops.fused.loss import linear_cross_entropy


class Seq2Seq(TextModel):
    """The first half of the blocks encodes. The others are causal, and each attends to the encoder's output.

    Both sides share the embedding. The last id of the vocabulary ends a text, and is the first that the decoder reads.
    """

    config: Seq2SeqConfig

    def __init__(self, config: Seq2SeqConfig, *, backend: str = "auto") -> None:
        self._backend = backend
        super().__init__(config, causal=True, backend=backend)
        self.source_norm = make_norm(self.mixers[0].layout, config.dim, self.lean)
        self.head = nn.Linear(config.dim, config.vocab, bias=False)

    @staticmethod
    def _build_mixers(config: Any, backend: str, **host: Any) -> list[Any]:
        """Without dropout, which would keep attention off its kernel."""
        sizes, half = (config.dim, config.heads, config.grid), config.depth // 2
        return [
            build_mixer(spec, *sizes, index=index, backend=backend, head_dim=config.head_dim, causal=index >= half)
            for index, spec in enumerate(config.mixers)
        ]

    def _block(self, mixer: Any, layout: Any) -> Block:
        config = self.config
        norm = make_norm(layout, config.dim, self.lean)
        cross = CrossAttention(config.dim, config.heads, config.head_dim, norm, config.dropout, self._backend)
        options: Any = {
            "mlp_dim": config.mlp_dim,
            "dropout": config.dropout,
            "hidden_dropout": False,
            "lean": self.lean,
        }
        return Block(mixer, config.dim, layout=layout, cross=cross if mixer.geometry.causal else None, **options)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.lean:
            nn.init.zeros_(self.head.weight)

    def forward(
        self,
        source: Tensor,
        ids: Tensor,
        *,
        mask: Tensor | None = None,
        targets: Tensor | None = None,
        smoothing: float = 0.0,
        cache: Decoding | None = None,
    ) -> Tensor:
        """(batch, tokens) ids of the sources, and of the translations so far, in; (batch, tokens, vocab) logits out.

        `mask` is the sources', False for padding on the right. With `targets`, an id for each row of logits, it returns
        their summed cross-entropy instead, with that much label `smoothing`. A negative target is left out.
        """
        cache = cache or Decoding()
        if cache.source is None:
            self._check_ids(source)
            if len(ids) != len(source):
                raise ValueError(f"got {len(source)} sources and {len(ids)} translations")
            cache.source = self._encoded(source, mask)._replace(projected={} if cache.layers else None)
        blocks = self._blocks()[self.config.depth // 2 :]
        layers: list[Cache | None] = [*cache.layers] or [None] * len(blocks)
        encoded = cache.source._replace(start=layers[0].seen if layers[0] else 0)
        first = self.dropout(self._look_up(ids, None, None, layers[0]))
        x = self._into_decoder(first)
        for block, layer in zip(blocks, layers, strict=True):
            x = block(x, cache=layer, first=first, source=encoded)
        x, head = self.norm(x), self._head_weight()
        if targets is None:
            return nn.functional.linear(x, head)
        loss = linear_cross_entropy(x, head, targets)
        if smoothing:  # the even share's loss exceeds the target's by how far its logit stands above the mean
            above = nn.functional.embedding(targets.clamp(min=0), head) - head.mean(0)
            loss = loss + smoothing * ((x * above).sum(2) * (targets >= 0)).sum()
        return loss

    def translate(
        self,
        source: Tensor,
        *,
        mask: Tensor | None = None,
        beams: int = 5,
        length_penalty: float = 1.0,
        cache: bool = True,
    ) -> list[list[int]]:
        """The ids of each source's translation, by beam search, with dropout and gradients off.

        A translation finishes with the end's id, unless it reached twice its source's length and 16, or the context.

        Args:
            mask: (batch, tokens), False for padding on the right.
            beams: the hypotheses that are kept. 1 is greedy.
            length_penalty: a hypothesis' log-probability is divided by its length to this power.
            cache: False recomputes each hypothesis at every step, for the same result up to rounding.
        """
        self._check_ids(source)
        layers = [Cache() for _ in self.blocks[self.config.depth // 2 :]] if cache else []
        with evaluating([*self.modules()]):
            return beam_search(self, source, mask, Decoding(layers), beams, length_penalty)

    def attention_maps(self, inputs: Tensor, *, mask: Tensor | None = None) -> list[Tensor | None]:
        """Those of the encoder's blocks, over these sources."""
        maps: list[Tensor | None] = []
        self._encoded(inputs, mask, maps)
        return maps

    def _encoded(self, source: Tensor, mask: Tensor | None, maps: list[Tensor | None] | None = None) -> Source:
        first = self.dropout(self._look_up(source, mask))
        return Source(self.source_norm(self._encode(first, first, mask, maps)), mask)

    def _encode(self, x: Tensor, first: Tensor, mask: Tensor | None, maps: list[Tensor | None] | None) -> Tensor:
        for block in self._blocks()[: self.config.depth // 2]:
            if maps is not None:
                maps.append(block.attention_weights(x, mask=mask, first=first))
            x = block(x, mask=mask, first=first)
        return x

    def _into_decoder(self, x: Tensor) -> Tensor:
        return x

    def _head_weight(self) -> Tensor:
        """With a share of the embedding, so that a word's rows learn from each other."""
        return self.head.weight.add(self.embedding.weight, alpha=(2 * self.config.dim) ** -0.5)


class ConvSeq2Seq(Seq2Seq):
    """ConvS2S (Gehring et al., arXiv 1705.03122): gated convolutions, with attention in each decoder layer."""

    def __init__(self, config: Seq2SeqConfig, *, backend: str = "auto") -> None:
        super().__init__(replace(config, positions="learned"), backend=backend)
        self.into_encoder, self.source_norm, self.into_decoder, self.norm = (
            KeepingLinear(config.dim, config.dim) for _ in range(4)
        )
        for mixer in self.mixers:
            mixer.dropout = config.dropout  # on each convolution's input

    def hidden(self) -> list[nn.Module]:
        return [self.blocks, self.into_encoder, self.source_norm, self.into_decoder, self.norm]

    def _block(self, mixer: Any, layout: Any) -> Block:
        if not isinstance(mixer, ConvS2S):
            raise ValueError("a convs2s model has no other mixer; a seq2seq model takes any")
        cross = MultiStepAttention(self.config.dim) if mixer.causal else None
        return Block(mixer, self.config.dim, mlp_dim=1, dropout=0, layout=layout._replace(mlp="none"), cross=cross)

    def reset_parameters(self) -> None:
        """Section 3.5 of the paper, by which the variance of the activations holds from layer to layer."""
        for table in (self.embedding.weight, self.positions):
            nn.init.normal_(table, std=0.1)  # type: ignore[arg-type]
        nn.init.normal_(self.head.weight, std=self.config.dim**-0.5)

    def _encoded(self, source: Tensor, mask: Tensor | None, maps: list[Tensor | None] | None = None) -> Source:
        first = self.dropout(self._look_up(source, mask))
        states = self.source_norm(self._encode(self.into_encoder(first), first, mask, maps))
        # Every decoder layer sends the encoder a gradient, so the sum is scaled down.
        states = states.detach().lerp(states, 1 / (2 * (self.config.depth - self.config.depth // 2)))
        lengths = torch.tensor(source.shape[1]) if mask is None else mask.sum(1)[:, None, None]
        return Source(states, mask, (states + first) * (lengths / 2).sqrt())

    def _into_decoder(self, x: Tensor) -> Tensor:
        return self.into_decoder(x)

    def _head_weight(self) -> Tensor:
        return self.head.weight
