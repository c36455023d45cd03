"""Recognising secrets, by the name that they are given under or by their own form."""

import re
from collections.abc import Iterator
from typing import Any

Span = tuple[int, int]

_SECRET_NAME = re.compile(
    r"(^|_)(secrets?|passwords?|passwd|passphrase|credentials?|auth|authorization|cookies?"
    r"|(api|access|account|secret|private|subscription|wandb)_?keys?)$"
)
_TOKEN_NAME = re.compile(r"(^|_)token$")
_VOCABULARY_NAME = re.compile(
    r"(^|_)(pad|padding|mask|bos|eos|eot|cls|class|sep|unk|start|end|stop|special|gap|image|audio|video|per)_token$"
)
_SPECIAL_TOKEN = re.compile(r"<[^<>\s]{1,40}>|\[[^\[\]\s]{1,40}\]")  # such as <think> or [MASK], under any name

# In each pattern, the group "secret" is the part to remove. A pattern is tried only on text that holds one of its
# lower-case words, since the snapshot scans a whole project at each launch, and a substring search is far quicker.
_FORMS = [
    (words, re.compile(pattern))
    for words, pattern in (
        (
            ("hf_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-", "sk-"),
            r"\b(?P<secret>(hf|gh[pousr])_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|sk-[\w-]{32,})",
        ),
        (
            ("private key",),
            r"(?s)(?P<secret>-----BEGIN [A-Z ]*PRIVATE KEY-----.{0,8000}?-----END [A-Z ]*PRIVATE KEY-----)",
        ),
        # A password may hold any character, "/" and "@" included. A port, or an image's tag and digest, is not one.
        (("://",), r"""://[^\s/:"]{0,256}:(?!\d+[/,'?#])(?P<secret>((?!://)[^\s"]){1,256})@(?!sha256:)"""),
        (("://",), r"https?://(?P<secret>[\w-]{20,}):?@"),  # a token in place of the user name
        (
            ("sig=", "signature=", "token=", "secret=", "password=", "pwd=", "credential=", "key="),
            r"(?i)[?&;]([\w-]*[-_])?(sig|signature|token|secret|password|pwd|credential|(api|access|account)?key)"
            r"""=(?P<secret>[^\s&;"']+)""",
        ),
        (("hooks.slack.com",), r"hooks\.slack\.com/services/(?P<secret>[\w/]{20,})"),
        (("login",), r"""wandb(\.login\(\s*(key\s*=\s*)?["']|[ \t]+login[ \t]+(--\w+[ \t]+)*)(?P<secret>[\w-]{20,})"""),
        # A database's connection string.
        (("password=", "pwd="), r"""(?i)\b(password|pwd)=(?P<secret>[^\s;"',)]+)(?=;|\s+\w+=)"""),
        (("password=",), r"(?i)\b(host|dbname|user)=[^\s,]+ password=(?P<secret>[^\s\"']+)"),
        (("authorization:",), r"(?i)\bauthorization:[ \t]*(bearer|basic|token)[ \t]+(?P<secret>[^\s\"']+)"),
        # But not a plain word.
        (("bearer",), r"\b[Bb]earer[ \t]+(?P<secret>(?=[a-z]*[A-Z\d._~+/=-][\w.~+/=-])[\w.~+/=-]{8,})"),
        (("key:", "token:", "secret:"), r"(?i)\bx-[\w-]{0,40}(key|token|secret):[ \t]*(?P<secret>[^\s\"']+)"),
    )
]
# Stands for a secret without holding it. An interpolation with a fallback does not count: that may be the secret.
REFERENCE = re.compile(r"""\$\{[^,{}]+(,\s*(null|''|""))?\}""")
_REFERENCE_IN_CODE = re.compile(rf"{REFERENCE.pattern}|\$[A-Z_][A-Z0-9_]*\b|\{{[\w.]*\}}|%s")
_MASK = "\0"


def is_secret_name(name: object, value: Any = "text") -> bool:
    """Whether a key, variable or flag of this name holds a secret. Empty values and booleans are never secrets."""
    if value is None or value == "" or isinstance(value, bool):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", str(name)).lower()
    if _TOKEN_NAME.search(words):
        return isinstance(value, str) and not _VOCABULARY_NAME.search(words) and not _SPECIAL_TOKEN.fullmatch(value)
    if words.rpartition("_")[2] == "pwd":  # a password, unless it is a working directory
        return name != "PWD" and not str(value).startswith(("/", ".", "~"))
    return bool(_SECRET_NAME.search(words))


def find_secrets(text: str, *, is_code: bool = False) -> Iterator[Span]:
    """Where `text` holds a secret of a known form. In code, `$NAME` and `{name}` are references like `${name}`."""
    lowered = text.casefold()
    if not (forms := [form for words, form in _FORMS if any(word in lowered for word in words)]):
        return
    masked = (_REFERENCE_IN_CODE if is_code else REFERENCE).sub(lambda match: _MASK * len(match[0]), text)
    for form in forms:
        for match in form.finditer(masked):
            if match["secret"].strip(_MASK) and not match["secret"].startswith("<not"):
                yield match.span("secret")


def replace_spans(text: str, replacements: dict[Span, str]) -> str:
    """Spans that overlap are merged, and get the replacement of the first."""
    parts, position = [], 0
    for start, end in sorted(replacements, key=lambda span: (span[0], -span[1])):
        if start >= position:
            parts += [text[position:start], replacements[start, end]]
        position = max(position, end)
    return "".join(parts) + text[position:]
