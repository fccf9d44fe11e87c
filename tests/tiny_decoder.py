"""A decoder of two layers, spelt as by onnxruntime-genai's builder, and ways to run it."""

import numpy as np
import onnx
import onnx.parser

import epkit

CAPACITY = 32
_LAYER = """
    qkv{n} = MatMul(h{n}, in{n})
    a{n}, present_k{n}, present_v{n} = com.microsoft.GroupQueryAttention
        <num_heads = 4, kv_num_heads = 2, do_rotary = 1>
        (qkv{n}, "", "", past_k{n}, past_v{n}, last, total, cos, sin)
    o{n} = MatMul(a{n}, out{n})
    h{next} = Add(h{n}, o{n})"""
CACHES = ("k0", "v0", "k1", "v1")


def model(head="logits = MatMul(h2, head)", last="last = Cast<to = 6>(before)"):
    pasts = ", ".join(f"float[batch, 2, past, 16] past_{each}" for each in CACHES)
    presents = ", ".join(f"float[batch, 2, total, 16] present_{each}" for each in CACHES)
    proto = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        decoder (int64[batch, tokens] ids, int64[batch, total] mask, {pasts})
            => (logits, {presents})
            <int64[1] axes = {{1}}, int64 one = {{1}}> {{
            count = ReduceSum<keepdims = 0>(mask, axes) before = Sub(count, one) {last}
            shape = Shape(mask) length = Gather(shape, one) total = Cast<to = 6>(length)
            h0 = Gather(embedding, ids)
            {_LAYER.format(n=0, next=1)} {_LAYER.format(n=1, next=2)}
            {head}
        }}""")
    random = np.random.default_rng(0)
    shapes = {"head": (64, 50)} | {f"in{n}": (64, 128) for n in (0, 1)}
    shapes |= {f"out{n}": (64, 64) for n in (0, 1)}
    weights = {name: random.standard_normal(shape) / 8 for name, shape in shapes.items()}
    angles = np.outer(np.arange(2 * CAPACITY), 0.5 ** np.arange(8))
    weights |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    weights["embedding"] = random.standard_normal((50, 64))
    for name, array in weights.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
    return proto


def bucketed(tokens=(1, 4, 8), total=(CAPACITY,)):
    options = epkit.SessionOptions()
    for name, sizes in (("tokens", tokens), ("total", total)):
        if sizes:
            options.add_dimension_buckets(name, sizes)
    return options


class Conversation:
    """Binds one buffer as each past and present."""

    def __init__(self, session, batch=1, device="cpu"):
        self.session, self.binding = session, session.io_binding()
        self.mask = np.ones((batch, 0), np.int64)
        self.binding.bind_output("logits")
        for each in CACHES:
            zeros = np.zeros((batch, 2, CAPACITY, 16), np.float32)
            cache = epkit.OrtValue.ortvalue_from_numpy(zeros, device)
            self.binding.bind_ortvalue_input(f"past_{each}", cache)
            self.binding.bind_ortvalue_output(f"present_{each}", cache)

    def feed(self, ids, mask=None):
        self.mask = np.hstack([self.mask, np.ones_like(ids) if mask is None else mask])
        self.binding.bind_cpu_input("ids", ids)
        self.binding.bind_cpu_input("mask", self.mask)
        self.session.run_with_iobinding(self.binding)
        return self.binding.get_outputs()[0].numpy()


def two_turns(session, device="cpu"):
    """The logits of two prompts, of 5 and 3 tokens, and of single tokens up to the capacity."""
    talk, random = Conversation(session, device=device), np.random.default_rng(1)
    counts = [5, *[1] * 9, 3, *[1] * (CAPACITY - 17)]
    return np.hstack([talk.feed(random.integers(0, 50, (1, count))) for count in counts])
