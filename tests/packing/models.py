"""Tiny random transformers models, and batches for them."""

import torch

from accel_trainer import set_seed
from accel_trainer.packing import model_call
from accel_trainer.parallel.layout import Layout

VOCABULARY, PAD, MASK = 40, 1, 39
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": PAD,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "initializer_range": 0.3,
}
DECODER = {"intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 8}
ENCODER = {"intermediate_size": 16, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "qwen2": (
        "Qwen2ForCausalLM",
        {**DECODER, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "qwen3": ("Qwen3ForCausalLM", DECODER),
    "qwen2_moe": (  # which also makes a mask, for a window of 0, that no layer uses
        "Qwen2MoeForCausalLM",
        {
            **DECODER,
            "num_experts": 2,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 8,
            "shared_expert_intermediate_size": 8,
        },
    ),
    "mistral": ("MistralForCausalLM", {**DECODER, "sliding_window": 16}),  # wider than the start-up comparison's rows
    "mixtral": ("MixtralForCausalLM", {**DECODER, "num_local_experts": 3, "output_router_logits": True}),
    "gemma2": (
        "Gemma2ForCausalLM",
        {**DECODER, "sliding_window": 6, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    ),
    "granite": ("GraniteForCausalLM", {**DECODER, "logits_scaling": 4.0}),
    "gpt2": ("GPT2LMHeadModel", {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "neox": ("GPTNeoXForCausalLM", {"intermediate_size": 16}),
    "opt": ("OPTForCausalLM", {"ffn_dim": 16, "word_embed_proj_dim": 16, "dropout": 0.0, "init_std": 0.3}),
    "bert": ("BertForMaskedLM", ENCODER),
    "roberta": ("RobertaForMaskedLM", ENCODER),
    "modernbert": (
        "ModernBertForMaskedLM",
        {"intermediate_size": 16, "local_attention": 8, "cls_token_id": 0, "sep_token_id": 2},
    ),
    "esm": (
        "EsmForMaskedLM",
        {**ENCODER, "position_embedding_type": "rotary", "token_dropout": True, "mask_token_id": MASK},
    ),
    "tagger": ("BertForTokenClassification", {**ENCODER, "num_labels": VOCABULARY}),
    "classifier": ("BertForSequenceClassification", ENCODER),
    "bloom": ("BloomForCausalLM", {}),
    "falcon": ("FalconForCausalLM", {}),
    "convolutions": ("Lfm2ForCausalLM", {**DECODER, "layer_types": ["conv", "full_attention"]}),
}


def tiny(kind, **options):
    import transformers

    if kind == "lora":
        import peft

        base = tiny("llama", **options)
        adapter = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj", "lm_head"], init_lora_weights=False)
        return peft.get_peft_model(base, adapter)
    set_seed(0)
    name, own = MODELS[kind]
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**{**SIZES, **own, **options}))
    if kind == "esm":
        model.esm.contact_head.requires_grad_(False)
    return model


def samples(lengths, seed=0):
    """About half of the tokens are targets, among them each sample's last, but not its first."""
    generator = torch.Generator().manual_seed(seed)
    made = []
    for length in lengths:
        ids = torch.randint(3, VOCABULARY, (length,), generator=generator)
        labels = torch.where(torch.rand(length, generator=generator) < 0.5, ids, -100)
        labels[-1], labels[0] = ids[-1], -100
        made.append(
            {"input_ids": ids.masked_fill(torch.rand(length, generator=generator) < 0.2, MASK), "labels": labels}
        )
    return made


def pad(rows, side="right"):
    def padded(key, value):
        return torch.nn.utils.rnn.pad_sequence([row[key] for row in rows], True, value, side)

    ids = padded("input_ids", PAD)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long(), "labels": padded("labels", -100)}


def flatten(rows, **options):
    import transformers

    return transformers.DataCollatorWithFlattening(**options)(rows)


def call_of(model, pack=True, forward=None):
    return model_call(model, model if forward is None else forward, pack=pack, layout=Layout())


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([each.grad.flatten().float().cpu() for each in model.parameters() if each.requires_grad])
