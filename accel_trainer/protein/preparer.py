"""E1's batches, under the names and signatures that users of Profluent-E1 already call."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch.nn.utils.rnn import pad_sequence

from accel_trainer.errors import ConfigError, DataError
from accel_trainer.protein.rows import PADDING, DataPrepConfig, check_sequence, lay_out, row_from_text
from accel_trainer.protein.tokenizer import PAD, TOKENS, VOCAB, get_tokenizer

_BOUNDARY_TOKENS = ["<bos>", "<eos>", "1", "2", "<pad>"]


def get_context(row: str) -> str | None:
    """The homologs of a row: the text before its last comma."""
    context, comma, _ = row.rpartition(",")
    return context if comma else None


class E1BatchPreparer:
    """Turns rows (homologs and then the query, joined by commas) into E1's inputs. It masks nothing."""

    def __init__(
        self,
        data_prep_config: DataPrepConfig | None = None,
        tokenizer: Tokenizer | None = None,
        preserve_context_labels: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        self.data_prep_config = data_prep_config or DataPrepConfig()
        self.tokenizer = tokenizer or get_tokenizer()
        self.preserve_context_labels = preserve_context_labels
        self.device = device
        self.vocab: dict[str, int] = self.tokenizer.get_vocab()
        if self.vocab.get("<pad>") != PAD or (self.tokenizer.padding or {}).get("pad_id", PAD) != PAD:
            raise ConfigError("the tokenizer's pad token must be <pad> with id 0, which E1's loss ignores")
        if missing := [token for token in (*_BOUNDARY_TOKENS, "?", "X") if token not in self.vocab]:
            raise ConfigError(f"the tokenizer lacks {', '.join(missing)}; add them, or use get_tokenizer()")
        self.pad_token_id = PAD
        self.mask_token = "?"
        self.mask_token_id = self.vocab["?"]
        self.X_token_id = self.vocab["X"]
        own_ids = [self.vocab.get(token, self.X_token_id) for token in TOKENS]
        self._own_ids = None if own_ids == list(VOCAB.values()) else np.array(own_ids, np.int64)

    @property
    def boundary_token_ids(self) -> torch.Tensor:
        return torch.tensor([self.vocab[token] for token in _BOUNDARY_TOKENS], device=self.device)

    def get_batch_kwargs(
        self, sequences: Sequence[str], device: torch.device | str = "cpu", non_blocking: bool = False
    ) -> dict[str, Any]:
        """Five int64 tensors of shape (rows, longest row), and the lists `context` and `context_len`."""
        if isinstance(sequences, str):
            raise DataError("get_batch_kwargs takes a list of rows; put the one string in a list")
        config = self.data_prep_config
        rows = [row_from_text(text, config, index) for index, text in enumerate(sequences)]
        arrays, lengths = lay_out(rows, config.remove_X_tokens)
        if self._own_ids is not None:
            arrays["input_ids"] = self._own_ids[arrays["input_ids"]]
        context_len = [sum(row[:-1]) for row in lengths]
        arrays["labels"][:] = arrays["input_ids"]
        if not self.preserve_context_labels:
            for index, length in enumerate(context_len):
                if length:
                    arrays["labels"][index, :length] = PAD
        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
        context = [self._context_text(text) for text in sequences]
        return _moved(tensors, device, non_blocking) | {"context": context, "context_len": context_len}

    def prepare_multiseq(self, row: str) -> dict[str, Any]:
        """The seven keys of `get_batch_kwargs` for one row."""
        return {key: value[0] for key, value in self.get_batch_kwargs([row]).items()}

    def prepare_singleseq(self, sequence: str) -> dict[str, torch.Tensor]:
        self.validate_sequence(sequence)
        row = self.prepare_multiseq(sequence)
        return {"input_ids": row["input_ids"], "labels": row["labels"], "position_ids": row["within_seq_position_ids"]}

    def pad_encodings(
        self,
        encodings: Sequence[Mapping[str, Any]],
        device: torch.device | str = "cpu",
        non_blocking: bool = False,
    ) -> dict[str, Any]:
        """A batch from results of `prepare_multiseq`."""
        if not encodings:
            raise DataError("a batch needs at least one row")
        tensors = {
            key: pad_sequence([row[key] for row in encodings], batch_first=True, padding_value=value).long()
            for key, value in PADDING.items()
        }
        lists = {key: [row[key] for row in encodings] for key in ("context", "context_len")}
        return _moved(tensors, device, non_blocking) | lists

    def validate_sequence(self, sequence: str) -> bool:
        """True for a valid sequence. Any other raises a ValueError that says where and why."""
        check_sequence(sequence, self.data_prep_config)
        return True

    def get_boundary_token_mask(self, tokens: torch.Tensor) -> torch.Tensor:
        return torch.isin(tokens, self.boundary_token_ids.to(tokens.device))

    def get_mask_positions_mask(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens == self.mask_token_id

    def _context_text(self, row: str) -> str:
        context = get_context(row)
        if context is None:
            return ""
        if self.data_prep_config.remove_X_tokens:
            context = context.replace("X", "")
        return "<bos>1" + context.replace(",", "2<eos><bos>1") + "2<eos>"


def _moved(tensors: dict[str, torch.Tensor], device: torch.device | str, non_blocking: bool) -> dict[str, Any]:
    return {key: tensor.to(device, non_blocking=non_blocking) for key, tensor in tensors.items()}
