"""The operators that QNN takes through the toolkit's decompositions.

Many of the other rules count on NaN, infinity, float32's digits or integers of full width.
"""

DECOMPOSED = frozenset(
    {
        "ReverseSequence",
        "RotaryEmbedding",
        "TensorScatter",
        "com.microsoft.Attention",
        "com.microsoft.BiasGelu",
        "com.microsoft.EmbedLayerNormalization",
        "com.microsoft.FastGelu",
        "com.microsoft.FusedMatMul",
        "com.microsoft.GatherBlockQuantized",
        "com.microsoft.GroupQueryAttention",
        "com.microsoft.MatMulNBits",
        "com.microsoft.MultiHeadAttention",
        "com.microsoft.RotaryEmbedding",
        "com.microsoft.SkipLayerNormalization",
        "com.microsoft.SkipSimplifiedLayerNormalization",
        "com.microsoft.TransposeMatMul",
    }
)
