"""The tiny, random models of `model_sweep.py`, each with one padded batch of five samples of different lengths."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from accel_trainer import set_seed

ROWS, WIDTH, WORDS = 5, 12, 48
LENGTHS = torch.tensor([3, 12, 5, 9, 7])
Batch = dict[str, Any]
_RANDOMNESS = re.compile(r"drop(out|_path|_prob|_rate)|pdrop|layerdrop|mask_time_prob|jitter")


@dataclass(frozen=True)
class Case:
    family: str
    model_class: str
    settings: dict[str, Any]
    make_batch: Callable[[], Batch]
    variant: str = ""
    adapter: tuple[str, dict[str, Any]] | None = None  # a PEFT config's class and arguments

    @property
    def name(self) -> str:
        return " ".join(filter(None, (self.model_class, self.variant)))

    def batch(self) -> Batch:
        set_seed(1)
        return self.make_batch()

    def base(self, dropout: bool) -> Any:
        set_seed(0)
        kind = getattr(transformers, self.model_class)
        config = kind.config_class(**copy.deepcopy(self.settings))
        if not dropout:
            _remove_dropout(config)
        model = kind(config)
        for module in model.modules():
            if not dropout and isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        return model

    def model(self, dropout: bool) -> Any:
        if self.adapter is None:
            return self.base(dropout)
        import peft

        return peft.get_peft_model(self.base(dropout), getattr(peft, self.adapter[0])(**self.adapter[1]))


def _remove_dropout(config: Any) -> None:
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            _remove_dropout(value)
        elif isinstance(value, float) and _RANDOMNESS.search(name):
            setattr(config, name, 0.0)


def tokens(lengths: torch.Tensor = LENGTHS) -> Batch:
    mask = torch.arange(WIDTH) < lengths[:, None]
    return {"input_ids": torch.randint(5, 40, (ROWS, WIDTH)) * mask, "attention_mask": mask.long()}


def labels_like(batch: Batch, values: torch.Tensor | None = None) -> torch.Tensor:
    return (batch["input_ids"] if values is None else values).masked_fill(batch["attention_mask"] == 0, -100)


def language() -> Batch:
    return {**(batch := tokens()), "labels": labels_like(batch)}


def masked_language() -> Batch:
    batch = language()
    batch["labels"][:, ::2] = -100
    return batch


def classes(count: int = 3) -> torch.Tensor:
    return torch.randint(count, (ROWS,))


def sentences() -> Batch:
    return {**tokens(), "labels": classes()}


def tags() -> Batch:
    return {**(batch := tokens()), "labels": labels_like(batch, torch.randint(3, (ROWS, WIDTH)))}


def spans() -> Batch:
    """The third answer lies outside its text, and is ignored."""
    starts = torch.tensor([1, 4, 99, 2, 3])
    return {**tokens(), "start_positions": starts, "end_positions": starts + 1}


def choices() -> Batch:
    pair = tokens(), tokens()
    return {**{key: torch.stack([each[key] for each in pair], 1) for key in pair[0]}, "labels": classes(2)}


def targets() -> torch.Tensor:
    return labels_like(tokens(LENGTHS.flip(0)))


def translation() -> Batch:
    return {**tokens(), "labels": targets()}


def pictures(size: int = 16) -> Batch:
    return {"pixel_values": torch.randn(ROWS, 3, size, size)}


def labelled_pictures() -> Batch:
    return {**pictures(32), "labels": classes()}


def segments() -> Batch:
    void = torch.arange(32)[:, None] < 2 * LENGTHS[:, None, None]
    return {**pictures(32), "labels": torch.randint(3, (ROWS, 32, 32)).masked_fill(void, 255)}


def masked_patches() -> Batch:
    return {**pictures(32), "bool_masked_pos": torch.arange(16) < LENGTHS[:, None]}


def boxes() -> Batch:
    labels = [{"class_labels": torch.randint(3, (n,)), "boxes": torch.rand(n, 4) * 0.4 + 0.2} for n in (1, 8, 2, 5, 3)]
    return {**pictures(32), "labels": labels}


def sound() -> Batch:
    return {"input_values": torch.randn(ROWS, 200)}


def transcribed() -> Batch:
    return {**sound(), "labels": targets()}


def with_image_tokens() -> Batch:
    batch = tokens(LENGTHS.clamp(min=6))
    batch["input_ids"][:, :4] = 41
    labels = labels_like(batch)
    return {**batch, **pictures(), "labels": labels.masked_fill(labels == 41, -100)}


LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SPECIAL = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = {**LAYERS, **SPECIAL, "max_position_embeddings": 32}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
GPT = {**SPECIAL, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
THREE = {"num_labels": 3}
STACKS = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
BART = {**SPECIAL, **STACKS, "encoder_attention_heads": 2, "decoder_attention_heads": 2, "decoder_start_token_id": 1}
T5 = {**SPECIAL, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
VIT = {**LAYERS, "image_size": 32, "patch_size": 8}
SMALL_VIT = {**VIT, "image_size": 16}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
SWIN = {"image_size": 32, "patch_size": 4, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4}
SEGFORMER = {
    **STAGES,
    **{"num_encoder_blocks": 2, "sr_ratios": [1, 1], "patch_sizes": [3, 3], "strides": [2, 2], "mlp_ratios": [1, 1]},
    **{"num_attention_heads": [1, 1], "decoder_hidden_size": 8},
}
WAVE = {
    **LAYERS,
    **{"vocab_size": WORDS, "conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (3, 3)},
    **{"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
}
CTC = {**WAVE, "ctc_loss_reduction": "mean"}
WHISPER = {**BART, "num_mel_bins": 8, "max_source_positions": 8, "max_target_positions": 32}
WHISPER |= {"suppress_tokens": None, "begin_suppress_tokens": None}
TWO_TOWERS = {"text_config": TEXT, "vision_config": SMALL_VIT}
EXPERTS = {**DECODER, "num_experts_per_tok": 1}
ON_VALUES = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}


def _cases(family: str, make_batch: Callable[[], Batch], ending: str, **settings: dict[str, Any]) -> list[Case]:
    return [Case(family, start + ending, own, make_batch) for start, own in settings.items()]


def _adapted(variant: str, config: str, arguments: dict[str, Any], base: Case | None = None) -> Case:
    base = base or Case("", "LlamaForCausalLM", DECODER, language)
    return Case("PEFT", base.model_class, base.settings, base.make_batch, variant, (config, arguments))


CASES = [
    *_cases("text", language, "ForCausalLM", Llama=DECODER, Mistral=DECODER, Qwen2=DECODER, Qwen3=DECODER),
    *_cases("text", language, "ForCausalLM", Gemma=DECODER, Gemma2=DECODER, Gemma3=DECODER, Olmo2=DECODER),
    *_cases("text", language, "ForCausalLM", Phi=TEXT, Phi3=TEXT, GPTNeoX=TEXT, Bart=BART, Granite=DECODER),
    *_cases("text", language, "ForCausalLM", OPT={**TEXT, "ffn_dim": 32, "word_embed_proj_dim": 16}),
    *_cases("text", language, "ForCausalLM", Bloom={**SPECIAL, "hidden_size": 16, "n_layer": 1, "n_head": 2}),
    *_cases(
        "text",
        language,
        "ForCausalLM",
        Falcon={**SPECIAL, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    ),
    *_cases("text", language, "ForCausalLM", Mamba={**SPECIAL, "hidden_size": 16, "num_hidden_layers": 1}),
    *_cases("text", language, "ForCausalLM", Qwen3Moe={**EXPERTS, "num_experts": 2, "moe_intermediate_size": 16}),
    Case("text", "MixtralForCausalLM", {**EXPERTS, "num_local_experts": 2, "output_router_logits": True}, language),
    Case("text", "GPT2LMHeadModel", GPT, language),
    Case("text", "BertLMHeadModel", {**TEXT, "is_decoder": True}, language),
    Case("text", "XLMWithLMHeadModel", {"vocab_size": WORDS, "emb_dim": 16, "n_layers": 1, "n_heads": 2}, language),
    *_cases("text", masked_language, "ForMaskedLM", Bert=TEXT, Roberta=TEXT, DebertaV2=TEXT, Electra=TEXT, Albert=TEXT),
    *_cases("text", masked_language, "ForMaskedLM", Esm={**TEXT, "mask_token_id": 4}),
    *_cases("text", masked_language, "ForMaskedLM", ModernBert={**TEXT, "cls_token_id": 1, "sep_token_id": 2}),
    *_cases("text", sentences, "ForSequenceClassification", Bert=TEXT | THREE, Llama=DECODER | THREE, GPT2=GPT | THREE),
    *_cases("text", tags, "ForTokenClassification", Bert=TEXT | THREE, Qwen2=DECODER | THREE),
    *_cases("text", spans, "ForQuestionAnswering", Bert=TEXT, Llama=DECODER),
    *_cases("text", choices, "ForMultipleChoice", Bert=TEXT),
    Case(
        "text",
        "RobertaForSequenceClassification",
        {**TEXT, "num_labels": 1},
        lambda: {**tokens(), "labels": torch.randn(ROWS)},
    ),
    Case("text", "BertForNextSentencePrediction", TEXT, lambda: {**tokens(), "labels": classes(2)}),
    Case("text", "ElectraForPreTraining", TEXT, lambda: {**tokens(), "labels": torch.randint(2, (ROWS, WIDTH))}),
    Case("text", "BertForPreTraining", TEXT, lambda: {**masked_language(), "next_sentence_label": classes(2)}),
    *_cases("encoder-decoder", translation, "ForConditionalGeneration", T5=T5, MT5=T5, UMT5=T5, Bart=BART),
    *_cases("encoder-decoder", translation, "ForConditionalGeneration", Pegasus=BART, M2M100=BART, Blenderbot=BART),
    Case("encoder-decoder", "MarianMTModel", BART, translation),
    Case(
        "encoder-decoder",
        "EncoderDecoderModel",
        {
            "encoder": {**TEXT, "model_type": "bert"},
            "decoder": {**TEXT, "model_type": "bert", "is_decoder": True, "add_cross_attention": True},
            **{"decoder_start_token_id": 1, "pad_token_id": 0},
        },
        translation,
    ),
    *_cases("vision", labelled_pictures, "ForImageClassification", ViT=VIT | THREE, DeiT=VIT | THREE, Beit=VIT | THREE),
    *_cases("vision", labelled_pictures, "ForImageClassification", Dinov2=VIT | THREE, Swin=SWIN | THREE),
    *_cases("vision", labelled_pictures, "ForImageClassification", ConvNext={**STAGES, **THREE, "num_stages": 2}),
    *_cases("vision", labelled_pictures, "ForImageClassification", ResNet={**STAGES, **THREE, "embedding_size": 8}),
    Case("vision", "SegformerForSemanticSegmentation", SEGFORMER | THREE, segments),
    Case("vision", "ViTForMaskedImageModeling", {**VIT, "encoder_stride": 8}, masked_patches),
    Case(
        "vision",
        "ViTMAEForPreTraining",
        {**VIT, **{f"decoder_{name}": value for name, value in LAYERS.items()}},
        lambda: {**pictures(32), "noise": torch.rand(ROWS, 16)},
    ),
    Case(
        "vision",
        "VideoMAEForVideoClassification",
        {**SMALL_VIT, **THREE, "num_frames": 2},
        lambda: {"pixel_values": torch.randn(ROWS, 2, 3, 16, 16), "labels": classes()},
    ),
    Case(
        "vision", "YolosForObjectDetection", {**VIT, **THREE, "image_size": [32, 32], "num_detection_tokens": 10}, boxes
    ),
    *_cases("audio", transcribed, "ForCTC", Wav2Vec2=CTC, Hubert=CTC, WavLM=CTC),
    Case("audio", "Wav2Vec2ForCTC", {**WAVE, "ctc_loss_reduction": "sum"}, transcribed, "with a summed loss"),
    Case("audio", "Wav2Vec2ForSequenceClassification", WAVE | THREE, lambda: {**sound(), "labels": classes()}),
    Case(
        "audio",
        "ASTForAudioClassification",
        {**LAYERS, **THREE, "max_length": 32, "num_mel_bins": 16},
        lambda: {"input_values": torch.randn(ROWS, 32, 16), "labels": classes()},
    ),
    Case(
        "audio",
        "WhisperForConditionalGeneration",
        WHISPER,
        lambda: {"input_features": torch.randn(ROWS, 8, 16), "labels": targets()},
    ),
    Case(
        "audio",
        "Speech2TextForConditionalGeneration",
        {**BART, "input_feat_per_channel": 8, "conv_channels": 16},
        lambda: {"input_features": torch.randn(ROWS, 16, 8), "labels": targets()},
    ),
    *_cases(
        "multimodal",
        lambda: {**tokens(), **pictures(), "return_loss": True},
        "Model",
        CLIP=TWO_TOWERS,
        Siglip=TWO_TOWERS,
    ),
    Case(
        "multimodal",
        "LlavaForConditionalGeneration",
        {
            "text_config": {**DECODER, "model_type": "llama"},
            "vision_config": {**SMALL_VIT, "model_type": "clip_vision_model"},
            **{"image_token_index": 41, "vision_feature_layer": -1},
        },
        with_image_tokens,
    ),
    Case(
        "multimodal",
        "BlipForConditionalGeneration",
        {"text_config": {**TEXT, "encoder_hidden_size": 16, "sep_token_id": 2}, "vision_config": SMALL_VIT},
        lambda: {**language(), **pictures()},
    ),
    Case("multimodal", "GitForCausalLM", {**TEXT, "vision_config": SMALL_VIT}, lambda: {**language(), **pictures()}),
    Case(
        "multimodal",
        "VisionEncoderDecoderModel",
        {
            "encoder": {**SMALL_VIT, "model_type": "vit"},
            "decoder": {**GPT, "model_type": "gpt2", "is_decoder": True, "add_cross_attention": True},
            **{"decoder_start_token_id": 1, "pad_token_id": 0},
        },
        lambda: {**pictures(), "labels": targets()},
    ),
    _adapted("with LoRA", "LoraConfig", {**ON_VALUES, "r": 2}),
    _adapted("with DoRA", "LoraConfig", {**ON_VALUES, "r": 2, "use_dora": True}),
    _adapted("with AdaLoRA", "AdaLoraConfig", {**ON_VALUES, "init_r": 4, "target_r": 2, "total_step": 10}),
    _adapted("with IA3", "IA3Config", {"task_type": "CAUSAL_LM"}),
    _adapted("with LoHa", "LoHaConfig", {**ON_VALUES, "r": 2}),
    _adapted("with LoKr", "LoKrConfig", {**ON_VALUES, "r": 2}),
    _adapted("with VeRA", "VeraConfig", {**ON_VALUES, "r": 2}),
    _adapted("with prompt tuning", "PromptTuningConfig", PROMPT),
    _adapted("with prefix tuning", "PrefixTuningConfig", PROMPT),
    _adapted("with P-tuning", "PromptEncoderConfig", {**PROMPT, "encoder_hidden_size": 8}),
    _adapted(
        "with LoRA",
        "LoraConfig",
        {"task_type": "SEQ_CLS", "r": 2},
        Case("", "BertForSequenceClassification", TEXT | THREE, sentences),
    ),
    _adapted(
        "with LoRA",
        "LoraConfig",
        {"task_type": "SEQ_2_SEQ_LM", "r": 2},
        Case("", "T5ForConditionalGeneration", T5, translation),
    ),
]
