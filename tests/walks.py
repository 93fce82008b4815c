"""The shortest-path task of Chen et al. 2021 (arXiv 2106.01345): from random walks, learn the best ones.

A prompt is a node's letter, and its completion a walk from there that ends at the goal, `a`.
"""

import random
import string

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

NODES, GOAL, LONGEST = string.ascii_lowercase[:20], "a", 10


class Graph:
    def __init__(self, seed=0):
        self.random, self.distances = random.Random(seed), {}
        while len(self.distances) < len(NODES):
            self.edges = {node: self.random.sample(NODES.replace(node, ""), 3) for node in NODES}
            self.distances = {GOAL: 0}
            for distance in range(1, LONGEST):
                near = [
                    node for node in NODES if any(self.distances.get(each) == distance - 1 for each in self.edges[node])
                ]
                self.distances = dict.fromkeys(near, distance) | self.distances
        self.prompts = [{"prompt": node} for node in NODES if node != GOAL]

    def random_walks(self, count):
        rows = []
        for _ in range(count):
            walk = self.random.choice(self.prompts)["prompt"]
            while walk[-1] != GOAL and len(walk) <= LONGEST:
                walk += self.random.choice(self.edges[walk[-1]])
            rows.append(
                {"prompt": walk[0], "completion": walk[1:], "reward": self.optimality([walk[0]], [walk[1:]])[0]}
            )
        return rows

    def optimality(self, prompts, completions):
        """1 for a shortest path, falling to 0 for one that is too long, leaves the edges or misses the goal."""

        def score(start, steps):
            is_walk = all(step in self.edges[node] for node, step in zip(start + steps, steps, strict=False))
            if not is_walk or not steps.endswith(GOAL):
                return 0.0
            return max(LONGEST + 1 - len(steps), 0) / (LONGEST + 1 - self.distances[start])

        return list(map(score, prompts, completions))


def tokenizer(nodes=NODES):
    backend = Tokenizer(models.WordLevel({token: number for number, token in enumerate(["</s>", *nodes])}, "</s>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def config():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaConfig(
        vocab_size=len(NODES) + 1, bos_token_id=None, eos_token_id=0, max_position_embeddings=16, **sizes
    )
