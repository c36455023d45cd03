"""Tiny transformers models with their data. transformers is imported on first use, since that takes seconds."""

import torch

from accel_trainer import set_seed

_BERT = {"vocab_size": 33, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_T5 = {"vocab_size": 33, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
_GPT2 = {"vocab_size": 33, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}
_MODELS = {
    "bert": ("BertForSequenceClassification", _BERT),
    "bert-masked": ("BertForMaskedLM", _BERT),
    "esm": ("EsmForMaskedLM", {**_BERT, "pad_token_id": 0, "position_embedding_type": "rotary"}),
    "gpt2": ("GPT2LMHeadModel", {**_GPT2, "bos_token_id": 1, "eos_token_id": 2}),
    "llama": ("LlamaForCausalLM", {**_BERT, "vocab_size": 301}),  # the embedding is larger than a layer
    "llama-tied": ("LlamaForCausalLM", {**_BERT, "vocab_size": 301, "tie_word_embeddings": True}),
    "t5": ("T5ForConditionalGeneration", {**_T5, "decoder_start_token_id": 0}),
    "vit": ("ViTForImageClassification", {**_BERT, "image_size": 8, "patch_size": 4}),
}
_LORA = {
    "bert": {"task_type": "SEQ_CLS"},
    "gpt2": {"task_type": "CAUSAL_LM", "fan_in_fan_out": True},
    "llama": {"task_type": "CAUSAL_LM"},
    "t5": {"task_type": "SEQ_2_SEQ_LM"},
}
NAMES = [*_MODELS, *(f"{name}+lora" for name in _LORA)]


def build(name, dropout=0.0):
    import transformers

    base, _, adapter = name.partition("+")
    class_name, options = _MODELS[base]
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**options)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, dropout)
    set_seed(0)
    model = model_class(config)
    if adapter:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=dropout, **_LORA[base]))
    return model


def samples(name, count=6):
    generator = torch.Generator().manual_seed(1)
    if name == "vit":
        images = torch.randn(count, 3, 8, 8, generator=generator)
        return [{"pixel_values": image, "labels": index % 2} for index, image in enumerate(images)]
    rows = torch.randint(3, 30, (count, 7), generator=generator)
    return [{"input_ids": row, "labels": row[0] % 2 if name.partition("+")[0] == "bert" else row} for row in rows]
