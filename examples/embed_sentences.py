"""Embeds sentences with all-MiniLM-L6-v2, and prints how alike they are.

    pip install huggingface_hub "tokenizers>=1"
    python examples/embed_sentences.py "A cat sits on the mat." "A kitten rests on a rug."

With `--tokens tokens.npz` it also saves the model's inputs, and prints the `inloco run` command for them.
"""

import argparse
import shlex

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import inloco as il

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat sits on the mat.",
    "A kitten is resting on a rug.",
    "The central bank raised interest rates again this quarter.",
]


def tokenise(sentences: list[str]) -> dict[str, np.ndarray]:
    """The model's three inputs, padded to the longest sentence."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.padding = Padding()
    encodings = tokenizer.compile().encode_batch(sentences)
    return {
        "input_ids": np.array([each.ids for each in encodings], np.int64),
        "attention_mask": np.array([each.attention_mask for each in encodings], np.int64),
        "token_type_ids": np.array([each.type_ids for each in encodings], np.int64),
    }


@il.jit
def pool(states, mask):
    """Each sentence's mean token state, without the padding, scaled to length 1."""
    total = il.sum(states * il.cast(mask, "float32")[:, :, None], axis=1)
    return total / il.sqrt(il.sum(total * total, axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description="Embed sentences with all-MiniLM-L6-v2.")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--tokens", metavar="FILE.npz", help="save the model's inputs here")
    arguments = parser.parse_args()

    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    feeds = tokenise(arguments.sentences)
    states = il.load(path).run(feeds)["last_hidden_state"]
    embeddings = pool(states, feeds["attention_mask"])

    print("Cosine similarity:")
    for sentence, row in zip(arguments.sentences, embeddings @ embeddings.T, strict=True):
        print(*(f"{value:5.2f}" for value in row), "", sentence)
    if arguments.tokens:
        with open(arguments.tokens, "wb") as file:
            np.savez(file, **feeds)
        command = ["inloco", "run", path, "--input", arguments.tokens, "--output", "states.npz"]
        print(f"\nThe same from the command line:\n{shlex.join(command)}")


if __name__ == "__main__":
    main()
