"""A decoder as onnxruntime-genai's builder writes one, and the two ways to feed it its cache."""

import numpy as np
from cpu_testing import graph_model
from onnx import helper

import epkit

WIDTH, HEADS, KEY_HEADS, DEPTH, VOCABULARY, POSITIONS = 64, 4, 2, 16, 96, 4096
_MICROSOFT = "com.microsoft"


def cache_names(layers):
    return [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]


def llama(layers):
    """Its sizes are small, since the host's work depends only on the number of nodes."""
    random, nodes, constants = np.random.default_rng(0), [], {}

    def node(op, *inputs, outputs=None, **attributes):
        names = []
        for each in inputs:
            names.append(each if isinstance(each, str) else f"constant{len(constants)}")
            if not isinstance(each, str):
                constants[names[-1]] = each
        outputs = outputs or [f"{op}{len(nodes)}"]
        nodes.append(helper.make_node(op, names, outputs, **attributes))
        return outputs[0]

    def linear(x, rows, columns, **name):
        weights = random.standard_normal((rows, columns), np.float32) / np.float32(rows**0.5)
        return node("MatMul", x, weights, **name)

    def add_and_norm(x, skip):
        outputs = [f"normed{len(nodes)}", "", "", f"sum{len(nodes)}"]
        scale = random.uniform(0.5, 1.5, WIDTH).astype(np.float32)
        node("SkipSimplifiedLayerNormalization", x, skip, scale, outputs=outputs, domain=_MICROSOFT)
        return outputs[0], outputs[3]

    last = node("Cast", node("Sub", node("ReduceSum", "mask", [1]), [1]), to=6)
    total = node("Cast", node("Gather", node("Shape", "mask"), 1), to=6)
    angles = np.outer(np.arange(POSITIONS), 0.5 ** np.arange(DEPTH // 2)).astype(np.float32)
    constants.update(cosines=np.cos(angles), sines=np.sin(angles))
    skip = node("Gather", random.standard_normal((VOCABULARY, WIDTH), np.float32), "tokens")
    x = node("SimplifiedLayerNormalization", skip, np.ones(WIDTH, np.float32))
    for layer in range(layers):
        pasts, presents = ([f"{time}.{layer}.key", f"{time}.{layer}.value"] for time in _TIMES)
        mixed = node(
            "GroupQueryAttention",
            linear(x, WIDTH, (HEADS + 2 * KEY_HEADS) * DEPTH),
            *("", "", *pasts, last, total, "cosines", "sines"),
            outputs=[f"mixed{layer}", *presents],
            domain=_MICROSOFT,
            num_heads=HEADS,
            kv_num_heads=KEY_HEADS,
            do_rotary=1,
        )
        x, skip = add_and_norm(linear(mixed, HEADS * DEPTH, WIDTH), skip)
        gate, up = (linear(x, WIDTH, 2 * WIDTH) for _ in range(2))
        hidden = node("Mul", node("Mul", gate, node("Sigmoid", gate)), up)
        x, skip = add_and_norm(linear(hidden, 2 * WIDTH, WIDTH), skip)
    linear(x, WIDTH, VOCABULARY, outputs=["logits"])
    tokens = np.zeros((1, 1), np.int64)
    feeds = {"tokens": tokens, "mask": tokens, **_empty_cache(layers, 1, 0)}
    outputs = ["logits", *(f"present.{name}" for name in cache_names(layers))]
    return graph_model(nodes, feeds, constants, outputs=outputs)


_TIMES = ("past", "present")


def _empty_cache(layers, batch, capacity):
    shape = (batch, KEY_HEADS, capacity, DEPTH)
    return {f"past.{name}": np.zeros(shape, np.float32) for name in cache_names(layers)}


class GrowingCache:
    """Each run's presents stay on the device, and are the next run's pasts."""

    def __init__(self, session, layers, *, batch=1, device="cuda", capacity=0):
        self.session, self.length = session, 0
        self.cache = {
            name: epkit.OrtValue.ortvalue_from_numpy(array, device)
            for name, array in _empty_cache(layers, batch, capacity).items()
        }

    def feed(self, tokens):
        """The logits, on the host."""
        logits, *presents = self.session.run_with_ort_values(None, self.cache | self._feeds(tokens))
        self.cache = dict(zip(self.cache, presents, strict=True))
        return logits.numpy()

    def _feeds(self, tokens):
        self.length += tokens.shape[1]
        return {"tokens": tokens, "mask": np.ones((len(tokens), self.length), np.int64)}


class SharedCache(GrowingCache):
    """Each buffer, of `capacity` tokens, is bound as both a past and a present."""

    def __init__(self, session, layers, *, capacity, **arguments):
        super().__init__(session, layers, capacity=capacity, **arguments)
        self.binding = session.io_binding()
        self.binding.bind_output("logits")
        for name, buffer in self.cache.items():
            self.binding.bind_ortvalue_input(name, buffer)
            self.binding.bind_ortvalue_output(name.replace(*_TIMES), buffer)

    def feed(self, tokens):
        for name, array in self._feeds(tokens).items():
            self.binding.bind_cpu_input(name, array)
        self.session.run_with_iobinding(self.binding)
        return self.binding.get_outputs()[0].numpy()
