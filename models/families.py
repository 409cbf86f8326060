"""The architectures that export_tiny.py knows, at tiny sizes."""

from dataclasses import dataclass, field
from typing import Any, Literal

HIDDEN, HEADS, LAYERS, VOCABULARY, IMAGE_SIZE = 48, 4, 2, 100, 24
# transformers maps these names to each family's own.
SIZES = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY}
COMMON = SIZES | {"max_position_embeddings": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MLP = {"intermediate_size": 80}
GROUPED = MLP | {"num_key_value_heads": 2}
BART = {"decoder_layers": LAYERS, "decoder_attention_heads": HEADS, "encoder_ffn_dim": 80, "decoder_ffn_dim": 80}
T5 = {"d_kv": 12, "d_ff": 80, "num_decoder_layers": LAYERS, "feed_forward_proj": "gated-gelu"}
VISION = MLP | {"image_size": IMAGE_SIZE, "patch_size": 8}
MOBILEBERT = {"embedding_size": 16, "intra_bottleneck_size": 16, "true_hidden_size": 16, "num_feedforward_networks": 1}
SEGFORMER = {"num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [16, 32]}
SEGFORMER |= {"patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]}
POSITIONS = ("position_ids",)


@dataclass(frozen=True)
class Family:
    model: str  # A class of transformers, and perhaps one of its parts: "BartModel.encoder".
    kind: Literal["encoder", "decoder", "cross", "image"]  # A cross decoder also attends to an encoder's output.
    config: dict[str, Any] = field(default_factory=dict)  # On top of COMMON.
    inputs: tuple[str, ...] = ()  # Optional inputs to export.
    dtype: str = "float32"

    @property
    def is_causal(self) -> bool:
        return self.kind in ("decoder", "cross")


FAMILIES = {
    "albert": Family("AlbertModel", "encoder", MLP | {"embedding_size": 16}),
    "bart_decoder": Family("BartForCausalLM", "cross", BART),
    "bart_encoder": Family("BartModel.encoder", "encoder", BART),
    "beit": Family("BeitModel", "image", VISION | {"use_relative_position_bias": True}),
    "bert": Family("BertModel", "encoder", MLP, ("token_type_ids",)),
    "biogpt": Family("BioGptForCausalLM", "decoder", MLP),
    "bloom": Family("BloomForCausalLM", "decoder"),
    "clip_text": Family("CLIPTextModel", "encoder", MLP),
    "clip_vision": Family("CLIPVisionModel", "image", VISION),
    "codegen": Family("CodeGenForCausalLM", "decoder", {"rotary_dim": 8, "n_inner": 80}, POSITIONS),
    "cohere": Family("CohereForCausalLM", "decoder", GROUPED, POSITIONS),
    "ctrl": Family("CTRLLMHeadModel", "decoder", {"dff": 80}, POSITIONS),
    "deberta": Family(
        "DebertaV2Model",
        "encoder",
        MLP | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
    ),
    "deit": Family("DeiTModel", "image", VISION),
    "dinov2": Family("Dinov2Model", "image", VISION),
    "distilbert": Family("DistilBertModel", "encoder", {"hidden_dim": 80}),
    "electra": Family("ElectraModel", "encoder", MLP | {"embedding_size": 16}),
    "esm": Family("EsmModel", "encoder", MLP | {"position_embedding_type": "rotary", "mask_token_id": 3}),
    "falcon": Family("FalconForCausalLM", "decoder", {"multi_query": True}, POSITIONS),
    "gemma": Family("GemmaForCausalLM", "decoder", GROUPED | {"head_dim": 16}, POSITIONS),
    "gemma2": Family(
        "Gemma2ForCausalLM", "decoder", GROUPED | {"head_dim": 16, "sliding_window": 6, "query_pre_attn_scalar": 20}
    ),
    "gemma3": Family(
        "Gemma3ForCausalLM",
        "decoder",
        GROUPED | {"head_dim": 16, "sliding_window": 6, "num_key_value_heads": 1},
        POSITIONS,
    ),
    "glm": Family("GlmForCausalLM", "decoder", GROUPED | {"head_dim": 16}, POSITIONS),
    "gpt2": Family("GPT2LMHeadModel", "decoder", {"n_inner": 80}, POSITIONS),
    "gpt_bigcode": Family("GPTBigCodeForCausalLM", "decoder", {"n_inner": 80}, POSITIONS),
    "gpt_neo": Family(
        "GPTNeoForCausalLM",
        "decoder",
        {"attention_types": [[["global", "local"], 1]], "window_size": 5, "num_layers": 2, "num_heads": 4},
        POSITIONS,
    ),
    "gpt_neox": Family("GPTNeoXForCausalLM", "decoder", MLP | {"rotary_pct": 0.5}, POSITIONS),
    "gptj": Family("GPTJForCausalLM", "decoder", {"rotary_dim": 8, "n_inner": 80}, POSITIONS),
    "granite": Family("GraniteForCausalLM", "decoder", GROUPED, POSITIONS),
    "llama": Family("LlamaForCausalLM", "decoder", GROUPED, POSITIONS),
    "llama_fp16": Family("LlamaForCausalLM", "decoder", GROUPED, POSITIONS, dtype="float16"),
    "marian": Family(
        "MarianForCausalLM", "cross", BART | {"decoder_vocab_size": VOCABULARY, "decoder_start_token_id": 1}
    ),
    "mistral": Family("MistralForCausalLM", "decoder", GROUPED | {"sliding_window": 6}, POSITIONS),
    "mobilebert": Family("MobileBertModel", "encoder", MLP | MOBILEBERT),
    "modernbert": Family(
        "ModernBertModel",
        "encoder",
        MLP
        | {
            "local_attention": 4,
            "global_attn_every_n_layers": 2,
            "cls_token_id": 1,
            "sep_token_id": 2,
            "reference_compile": False,
        },
    ),
    "mpnet": Family("MPNetModel", "encoder", MLP),
    "mpt": Family("MptForCausalLM", "decoder", {"max_seq_len": 32}),
    "nemotron": Family("NemotronForCausalLM", "decoder", GROUPED, POSITIONS),
    "olmo": Family("OlmoForCausalLM", "decoder", MLP | {"clip_qkv": 4.0}, POSITIONS),
    "olmo2": Family("Olmo2ForCausalLM", "decoder", MLP, POSITIONS),
    "openai_gpt": Family("OpenAIGPTModel", "encoder"),
    "opt": Family("OPTForCausalLM", "decoder", {"ffn_dim": 80, "word_embed_proj_dim": HIDDEN}),
    "pegasus": Family("PegasusForCausalLM", "cross", BART),
    "persimmon": Family("PersimmonForCausalLM", "decoder", MLP, POSITIONS),
    "phi": Family("PhiForCausalLM", "decoder", MLP | {"partial_rotary_factor": 0.5}, POSITIONS),
    "phi3": Family("Phi3ForCausalLM", "decoder", GROUPED, POSITIONS),
    "qwen3": Family("Qwen3ForCausalLM", "decoder", GROUPED | {"head_dim": 16}, POSITIONS),
    "roberta": Family("RobertaModel", "encoder", MLP),
    "roformer": Family("RoFormerModel", "encoder", MLP),
    "segformer": Family("SegformerModel", "image", SEGFORMER),
    "siglip": Family("SiglipVisionModel", "image", VISION),
    "smollm3": Family("SmolLM3ForCausalLM", "decoder", GROUPED, POSITIONS),
    "squeezebert": Family("SqueezeBertModel", "encoder", MLP | {"embedding_size": HIDDEN}),
    "stablelm": Family("StableLmForCausalLM", "decoder", GROUPED | {"partial_rotary_factor": 0.5}, POSITIONS),
    "starcoder2": Family("Starcoder2ForCausalLM", "decoder", GROUPED | {"sliding_window": 6}, POSITIONS),
    "swin": Family(
        "SwinModel",
        "image",
        {
            "image_size": 24,
            "patch_size": 2,
            "embed_dim": 16,
            "depths": [2, 2],
            "num_heads": [2, 4],
            "num_attention_heads": [2, 4],
            "window_size": 3,
        },
    ),
    "t5_decoder": Family("T5Model.decoder", "cross", T5),
    "umt5": Family("UMT5EncoderModel", "encoder", T5),
    "xglm": Family("XGLMForCausalLM", "decoder", {"ffn_dim": 80}),
    "xlm": Family("XLMModel", "encoder"),
}
