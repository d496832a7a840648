"""Prints expected.json: the training of examples/cuda_mlp on 2 ranks, done again in NumPy."""

import json

import numpy as np

RANKS, LAYERS, WIDTH, BATCH, STEPS = 2, 3, 64, 32, 100
RATE, DECAY, BETA1, BETA2, EPSILON = 1e-2, 1e-2, 0.9, 0.999, 1e-8


def bf16(values):
    bits = np.asarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32)


def uniform(columns, limit, seed):
    """A column-major matrix of the numbers that std::mt19937 gives."""
    words = np.random.RandomState(seed).randint(0, 2**32, WIDTH * columns, np.uint32)
    values = np.float32(limit) * (words.astype(np.float32) * np.float32(2**-31) - 1)
    return values.reshape(columns, WIDTH).T


def loss_and_gradients(weights, batch):
    inputs = [batch]
    for weight in weights[:-1]:
        inputs.append(np.maximum(bf16(weight @ inputs[-1]), 0))
    errors = bf16(weights[-1] @ inputs[-1] - batch)
    gradients, upstream = [], errors
    for weight, seen in zip(weights[::-1], inputs[::-1], strict=True):
        gradients.insert(0, bf16(upstream @ seen.T))
        upstream = bf16(weight.T @ upstream) * (seen > 0)
    return np.mean(np.square(errors, dtype=np.float64)), gradients


def train():
    weights = np.stack([uniform(WIDTH, 0.2, layer) for layer in range(LAYERS)])
    batches = [bf16(uniform(BATCH, 1, LAYERS + rank)) for rank in range(RANKS)]
    first, second = np.zeros_like(weights), np.zeros_like(weights)
    for step in range(1, STEPS + 1):
        results = [loss_and_gradients(bf16(weights), batch) for batch in batches]
        gradient = np.mean([gradients for _, gradients in results], axis=0)
        gradient *= min(1, 1 / (np.linalg.norm(gradient) + 1e-6))
        first = BETA1 * first + (1 - BETA1) * gradient
        second = BETA2 * second + (1 - BETA2) * gradient**2
        update = first / (1 - BETA1**step) / (np.sqrt(second / (1 - BETA2**step)) + EPSILON)
        weights = weights * (1 - RATE * DECAY) - RATE * update
        if step == 1 or step % 20 == 0:
            yield {"step": step, "loss": round(np.mean([loss for loss, _ in results]), 6)}


print(json.dumps({"steps": list(train())}, indent=1))
