"""E1's vocabulary."""

from string import ascii_uppercase

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<pad>", "<bos>", "<eos>", "<bos_glm>", "<eos_span>", "?"]
TOKENS = [*SPECIAL_TOKENS, "1", "2", *ascii_uppercase]
VOCAB = {token: index for index, token in enumerate(TOKENS)}

PAD, BOS, MASK, FIRST_RESIDUE, UNKNOWN = (VOCAB[token] for token in ("<pad>", "<bos>", "?", "A", "X"))
# Ids fit in a byte, so `bytes.translate` tokenises and `bytes.join` lays out a row.
OPENING = bytes([VOCAB["<bos>"], VOCAB["1"]])
CLOSING = bytes([VOCAB["2"], VOCAB["<eos>"]])
BOUNDARY_LENGTH = len(OPENING + CLOSING)
LETTERS_TO_IDS = bytes.maketrans(ascii_uppercase.encode(), bytes(VOCAB[letter] for letter in ascii_uppercase))
IDS_TO_LETTERS = bytes.maketrans(bytes(VOCAB[letter] for letter in ascii_uppercase), ascii_uppercase.encode())


def get_tokenizer() -> Tokenizer:
    """E1's tokenizer, built without a download."""
    tokenizer = Tokenizer(models.WordLevel(VOCAB, unk_token="X"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), behavior="isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.enable_padding(direction="right", pad_id=PAD, pad_token="<pad>")
    return tokenizer
