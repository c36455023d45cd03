"""All that the package knows of transformers and PEFT. Neither is imported unless the model is one of theirs."""
