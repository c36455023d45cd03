"""The everyday examples, on tiny models that are made here, on one process and on two."""

import io
import logging
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from accel_trainer import set_seed
from accel_trainer.tracking import read_metrics
from tests.support.processes import run_processes
from tests.support.scripts import run_script

SHORT = ["train.max_steps=2", "data.batch_size=5", "eval.max_samples=11", "log.trackers=[]"]
EXAMPLES = {
    "text_classification": (["model=bert", *SHORT], "f1"),
    "chat_lora": (["model=llama", *SHORT], "loss"),
    "image_classification": (["model=resnet", *SHORT], "accuracy"),
    "contrastive": (["model=bert", *SHORT], "accuracy"),
    "pretraining": (["width=16", "train.max_tokens=1000", *SHORT[1:]], "bits_per_byte"),
}


def make_models():
    import tokenizers
    import transformers

    set_seed(0)
    characters = ["[PAD]", "[UNK]", "[END]", *map(chr, range(32, 127))]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(characters)}, [], unk_token="[UNK]")
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", eos_token="[END]")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}[END]{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(characters), "pad_token_id": 0}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    transformers.BertModel(transformers.BertConfig(**sizes, **no_dropout)).save_pretrained("bert")
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained("llama")
    resnet = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(resnet).save_pretrained("resnet")
    for folder in ("bert", "llama"):
        tokenizer.save_pretrained(folder)


def run_examples(folder, *arguments):
    """For each example: what it printed last, its warnings, and its exit code."""
    outcomes, heard = {}, []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: heard.append(record.getMessage())
    for name in ("accel_trainer", "transformers"):
        logging.getLogger(name).addHandler(handler)
    for name, (own, _) in EXAMPLES.items():
        code = None
        with redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings(record=True) as caught:
            try:
                run_script(f"examples/{name}.py", f"run.dir={folder}/{name}", *own, *arguments)
            except SystemExit as ending:
                code = ending.code
        outcomes[name] = printed.getvalue(), heard + [str(w.message) for w in caught if w.category is UserWarning], code
        heard.clear()
    return outcomes


def on_one_process():
    make_models()
    return run_examples("one"), run_examples("checked", "run.check=true")


def test_the_examples_pass_run_check_and_agree_on_one_process_and_on_two_without_a_warning():
    environment = {"HF_HUB_OFFLINE": "1"}
    [(one, checked)] = run_processes(on_one_process, count=1, env=environment, timeout=250)
    two, other = run_processes(run_examples, "two", env=environment, timeout=250)
    for name, (_, metric) in EXAMPLES.items():
        for printed, heard, code in (one[name], two[name]):
            assert " -> " in printed.splitlines()[-1] and heard == other[name][1] == [] and code is None, name
        first, second = ([r for r in read_metrics(Path(f, name)) if r["split"] == "eval"][-1] for f in ("one", "two"))
        if name != "image_classification":  # its augmentation draws other numbers on two processes
            assert second["loss"] == pytest.approx(first["loss"], rel=1e-4), name
        assert metric in first

    for name, (printed, heard, code) in checked.items():
        failed = [line for line in printed.splitlines() if "FAIL" in line]
        if name == "contrastive":  # its loss compares the samples of a batch
            assert (
                code == 1
                and failed
                and all("micro-batch" in line or "cut" in line or "split" in line for line in failed)
            )
        else:
            assert (code, failed, heard) == (0, [], []), printed
