"""Exports, rewrites and runs tiny seeded models in one process, with optimum's and onnxruntime's
tools. It knows nothing of epkit. The argument is the file to save the answers in.
"""

import sys
import tempfile
from pathlib import Path

import onnx
import onnxruntime
import optimum.onnxruntime as optimum
import sentence_transformers
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks.clients import SENTENCES, save

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
WORDS = sorted({word for sentence in SENTENCES for word in sentence.lower().strip(".").split()})


def exported(folder, config, torch_class, optimum_class, **arguments):
    torch.manual_seed(0)
    torch_class.from_config(config).save_pretrained(folder / "torch")
    optimum_class.from_pretrained(folder / "torch", export=True).save_pretrained(folder / "onnx")
    return optimum_class.from_pretrained(folder / "onnx", **arguments)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self.feeds = iter([{name: each.numpy() for name, each in inputs.items()}])

    def get_next(self):
        return next(self.feeds, None)


def encoder(folder):
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS]))
    tokenizer = transformers.BertTokenizerFast(folder / "vocab.txt", mask_token="[UNK]")
    tokenizer.save_pretrained(folder / "torch")
    inputs = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    kind = optimum.ORTModelForFeatureExtraction
    model = exported(
        folder,
        transformers.BertConfig(vocab_size=len(tokenizer), num_attention_heads=4, **SIZES),
        transformers.AutoModel,
        kind,
        provider="CPUExecutionProvider",
        provider_options={"device_id": 0, "arena_extend_strategy": "kSameAsRequested"},
        session_options=options,
    )
    yield "features", model(**inputs).last_hidden_state
    yield "moved", model.to("cpu")(**inputs).last_hidden_state
    pipeline = optimum.pipeline("feature-extraction", model, tokenizer=tokenizer)
    yield "pipeline", pipeline(SENTENCES[0])

    def features(name):
        return kind.from_pretrained(folder / "onnx", file_name=name)(**inputs).last_hidden_state

    for level in ("O1", "O2", "O3"):
        config = optimum.AutoOptimizationConfig.with_optimization_level(level)
        optimum.ORTOptimizer.from_pretrained(model).optimize(config, folder / "onnx", level)
        yield level, features(f"model_{level}.onnx")
    config = optimum.AutoQuantizationConfig.avx2(is_static=False, reduce_range=True)
    quantizer = optimum.ORTQuantizer.from_pretrained(folder / "onnx", "model.onnx")
    quantizer.quantize(config, folder / "onnx", "dynamic")
    yield "quantized dynamically", features("model_dynamic.onnx")

    source = folder / "onnx/model.onnx"
    fused = optimize_model(onnx.load(source), "bert", 4, 64, opt_level=1)
    fused.save_model_to_file(str(folder / "onnx/fused.onnx"))
    yield "fused in memory", features("fused.onnx")
    quantization.quant_pre_process(source, folder / "ready.onnx", auto_merge=True)
    quantization.quantize_static(
        folder / "ready.onnx",
        folder / "onnx/static.onnx",
        Samples(inputs),
        op_types_to_quantize=["MatMul"],
        reduce_range=True,
    )
    yield "quantized statically", features("static.onnx")
    packer = MatMulNBitsQuantizer(onnx.load(source), block_size=32)
    packer.process()
    packer.model.save_model_to_file(str(folder / "onnx/int4.onnx"))
    yield "4 bits", features("int4.onnx")

    embedder = sentence_transformers.SentenceTransformer(str(folder / "torch"), backend="onnx")
    yield "sentences", embedder.encode(SENTENCES)


def decoder(folder):
    config = transformers.LlamaConfig(
        vocab_size=256, num_attention_heads=4, num_key_value_heads=2, pad_token_id=0, **SIZES
    )
    model = exported(folder, config, transformers.AutoModelForCausalLM, optimum.ORTModelForCausalLM)
    ids = torch.tensor([[0, 0, 5, 6, 7], [8, 9, 10, 11, 12]])
    for bound, beams in ((False, 1), (True, 1), (True, 2)):
        model.use_io_binding = bound
        result = model.generate(
            ids,
            attention_mask=(ids > 0).long(),
            num_beams=beams,
            max_new_tokens=8,
            return_dict_in_generate=True,
            output_logits=True,
        )
        yield f"llama, bound {bound}, {beams} beams", torch.stack(result.logits)


if __name__ == "__main__":
    answers = {}
    for steps in (encoder, decoder):
        with tempfile.TemporaryDirectory() as scratch:
            answers.update(steps(Path(scratch)))
    save(sys.argv[1], answers)
