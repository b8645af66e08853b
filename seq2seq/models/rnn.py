"""Recurrent encoder-decoders (Sutskever et al., 2014; Bahdanau et al. and Luong et al., 2015)."""

from typing import Annotated, Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from seq2seq.models.common import EncoderDecoder
from seq2seq.models.rnn_attention import SCORES, SPANS, Memory, Remember, SourceAttention
from seq2seq.models.rnn_encoder import CELLS, SELF_ATTENTIONS, RnnEncoder
from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, Rate, one_of
from vit_jax.core.tokens import PAD
from vit_jax.layers.dropout import dropout
from vit_jax.layers.intermediates import expose
from vit_jax.layers.tokens import TokenEmbeddings
from vit_jax.models.common.registry import register_family


class State(NamedTuple):
    """Of K hypotheses a sentence: each layer's carry [N, K, hidden], and the last output."""

    carries: tuple[Any, ...]
    output: Array


class DecoderStep(nn.Module):
    """Reads a token's embedding [N, K, E]. Gives the state, the output [N, K, E] and the weights.

    "additive" and "location" score from the state before the step and feed the context into the
    cell. The others score from the state after it, and feed the output into the next step.
    With "none" the context is the encoder's summary at every step (Cho et al., 2014).
    """

    cell: str
    hidden: int
    score: str
    span: str
    window: int
    max_positions: int
    dropout: float
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self, state: State, embedded: Array, index: Array | int, memory: Memory, train: bool
    ) -> tuple[State, Array | None]:
        fields = self.score, self.span, self.window, self.max_positions
        attention = SourceAttention(*fields, self.dtype, name="attention")
        context, weights, fed = None, None, state.output
        if self.score in ("additive", "location"):
            top = state.carries[-1][1] if self.cell == "lstm" else state.carries[-1]
            context, weights = attention(top, embedded, memory, index, train)
            fed = context
        elif self.score == "none":
            fed = context = memory.summary[:, None].repeat(embedded.shape[1], axis=1)

        x, carries = jnp.concatenate([embedded, fed], -1), []
        for layer, carry in enumerate(state.carries):
            x = dropout(self, x, self.dropout, train) if layer else x
            cell = CELLS[self.cell](self.hidden, dtype=self.dtype, name=f"cell_{layer}")
            carry, x = cell(carry, x)
            carries.append(carry)

        if context is None:
            context, weights = attention(x, embedded, memory, index, train)
        x = jnp.concatenate([context, x], -1)
        output = jnp.tanh(nn.Dense(embedded.shape[-1], dtype=self.dtype, name="combine")(x))
        return State(tuple(carries), dropout(self, output, self.dropout, train)), weights


class Rnn(EncoderDecoder):
    """See `SourceAttention` for `score`, `span` and `window`.

    Attributes:
      width: of the embeddings, and of the decoder's output.
      self_attention: added to the encoder's states: "none", "dot" (no parameters) or "qkv".
      max_positions: the source positions that "location" scores, and the longest translation.
    """

    width: Count = 300
    hidden: Count = 500
    depth: Count = 1
    cell: Annotated[str, one_of(CELLS)] = "lstm"
    bidirectional: bool = True
    score: Annotated[str, one_of(SCORES)] = "general"
    span: Annotated[str, one_of(SPANS)] = "global"
    window: Count = 10
    self_attention: Annotated[str, one_of(SELF_ATTENTIONS)] = "none"
    max_positions: Count = 512
    tie_embeddings: bool = True
    dropout: Rate = 0.2

    def setup(self) -> None:
        sizes = self.vocab_size, self.width
        self.embedding = TokenEmbeddings(*sizes, self.tie_embeddings, self.dtype)
        layers = self.depth, self.bidirectional, self.self_attention
        self.encoder = RnnEncoder(self.cell, self.hidden, *layers, self.dropout, self.dtype)
        self.memory = Remember(self.score, self.dtype)
        self.bridge = nn.Dense(self.depth * self.hidden)
        attention = self.score, self.span, self.window, self.max_positions
        self.decoder = DecoderStep(self.cell, self.hidden, *attention, self.dropout, self.dtype)

    def __call__(self, source: Array, target: Array, train: bool = False) -> Array:
        memory, state = self._read(source, 1, train)
        embedded = dropout(self, self._embed(target), self.dropout, train)

        def step(decoder: DecoderStep, state: State, inputs: Any) -> tuple[State, Any]:
            token, index = inputs
            state, weights = decoder(state, token, index, memory, train)
            return state, (state.output, weights)

        split_rngs: Any = {"params": False, "dropout": True}
        scan = nn.scan(step, variable_broadcast="params", split_rngs=split_rngs)
        by_time = (embedded.swapaxes(0, 1)[:, :, None], jnp.arange(target.shape[1]))
        _, (outputs, weights) = scan(self.decoder, state, by_time)
        if weights is not None:
            expose(self, "weights", weights.transpose(1, 2, 0, 3))  # [N, 1 head, T, S]
        return self.embedding.logits(outputs[:, :, 0].swapaxes(0, 1), train)

    def encode(self, source: Array, train: bool = False) -> tuple[Array, Array]:
        """[N, S] -> states [N, S, hidden], which are zero at padding, and a summary [N, hidden]."""
        return self.encoder(self.embedding.read_source(source), source != PAD, train)

    def start(self, source: Array, beam: int, length: int) -> None:
        memory, state = self._read(source, beam, False)
        self.put_variable("cache", "source", memory)
        self.put_variable("cache", "state", state)

    def step(self, tokens: Array, parents: Array, index: Array | int) -> Array:
        state: Any = self.get_variable("cache", "state")
        state = jax.tree.map(lambda x: jnp.take_along_axis(x, parents[..., None], axis=1), state)
        memory: Memory = self.get_variable("cache", "source")
        state, _ = self.decoder(state, self._embed(tokens), index, memory, False)
        self.put_variable("cache", "state", state)
        return self.embedding.logits(state.output)

    @property
    def alignment(self) -> str | None:
        return None if self.score == "none" else "weights"

    def _embed(self, target: Array) -> Array:
        return self.embedding.read_target(target).astype(self.dtype)

    def _read(self, source: Array, beam: int, train: bool) -> tuple[Memory, State]:
        states, summary = self.encode(source, train)
        first = jnp.tanh(self.bridge(summary))[:, None].repeat(beam, axis=1)
        carries = tuple(
            (jnp.zeros_like(h), h) if self.cell == "lstm" else h
            for h in jnp.split(first, self.depth, axis=-1)
        )
        output = jnp.zeros((*first.shape[:2], self.width), self.dtype)
        return self.memory(states, source != PAD, summary), State(carries, output)

    @nn.nowrap
    def check(self) -> None:
        if self.bidirectional and self.hidden % 2:
            raise UserError(f"Two directions share hidden ({self.hidden}), so it must be even.")
        if self.score == "none" and (self.span, self.self_attention) != ("global", "none"):
            raise UserError(
                "With score='none' the decoder never looks at the source's positions, so span and "
                "self_attention would have no effect."
            )


register_family("rnn", {"rnn": Rnn})
