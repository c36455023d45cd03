"""Secrets of every form leave the snapshot and the command line, and other text stays as it is."""

import json
import tomllib

import pytest
import yaml

from accel_trainer.config.redaction import NOT_STORED, is_secret, scrub
from accel_trainer.runs.scrubbing import scrub_command, scrub_file


@pytest.mark.parametrize(
    "text",
    [
        "redis://:q7z@host:6379/0",
        "https://me:q7z$q7z@host",
        "https://me:$Q7Zq7z@host",
        "s3://KEY:a/q7z+q7z@bucket/run",
        "simplecache::sftp://me@corp:a@q7z@host/run",
        "https://me:${oc.env:PASSWORD,q7z}@host",
        "https://q7zq7zq7zq7zq7zq7zq7z@host/repo.git",
        "https://account.blob.example/run?sv=2024&sig=q7z%2B",
        "https://host/run?X-Amz-Signature=q7z",
        "AccountName=me;AccountKey=q7z==;Suffix=example",
        "host=db user=me password=q7z",
        "Authorization: Basic q7z",
        "Bearer q7z.q7z.q7z",
        "X-Api-Key: q7z",
    ],
)
def test_a_secret_is_recognised_by_its_form(text):
    assert is_secret(("note",), text)
    assert "q7z" not in scrub(text)
    assert scrub(scrub(text)) == scrub(text)


@pytest.mark.parametrize(
    "text",
    [
        "hf://user/repo@main",
        "http://host:8080/user/repo@main",
        "ssh://git@host:22/repo",
        "abfs://container@account.example/run",
        "zip://a::s3://bucket/b@1.zip",
        "docker://ubuntu:24.04@sha256:abc",
        "https://${oc.env:USER}:${oc.env:PASSWORD}@host",
        "the bearer instruments.",
    ],
)
def test_text_that_only_resembles_a_secret(text):
    assert not is_secret(("note",), text)


FILES = {
    "a.yaml": """\
kept: 1  # a comment
password: two q7z words
headers: {Authorization: Bearer q7z, Accept: text}
private_key: |
  q7z
  q7z
api_keys: [q7z, "q7z"]
credentials:
  inner:
    - q7z
shared: &shared q7z
secret: *shared
env:
  - {name: HF_TOKEN, value: q7z}
run: export API_KEY="a q7z"
# api_key: an old q7z
""",
    "a.json": '{"kept": 1, "credentials": {"a": ["q7z"]},\n\t"password":\n"a \\" q7z"}',
    "a.toml": 'kept = 1\npassword = """\nq7z\n"""\napi_key = [\n  "q7z",\n]\n# secret = "q7z"\n',
    "a.ini": "[a]\nkept = 1\npassword = two q7z\n  q7z\ndb_pwd = q7z\n",
    "a.sh": 'kept=1\nexport API_KEY="a q7z"\ncurl -H "Authorization: Bearer q7z" --password q7z\nTOKEN=a,q7z\n',
    "Dockerfile": "ENV kept 1\nENV HF_TOKEN q7z\n",
    "a.py": 'kept = 1\nlogin(api_key="q7zq7zq7z")\nheaders = {"Authorization": "Bearer q7zq7zq7z"}\n',
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_keeps_everything_but_its_secrets(name):
    clean = scrub_file(name, FILES[name], (), is_config=name != "a.py")
    assert "q7z" not in clean
    assert "kept" in clean
    if parse := {"a.yaml": yaml.safe_load, "a.json": json.loads, "a.toml": tomllib.loads}.get(name):
        assert parse(clean)["kept"] == 1


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "api_key: ${oc.env:KEY}\nmask_token: <mask>\ntoken: null\nmax_tokens: 5  # tokens: many\n"),
        ("a.yaml", "{% if a %}\ntokenizer: [\n"),
        ("Makefile", "PWD := $(shell pwd)\n"),
        ("a.json", '{"pad_token":   "<pad>", "use_auth": true}'),
        ("a.sh", 'export HF_TOKEN="$TOKEN"\ngit clone https://me:$TOKEN@host/repo\nKEY=$(cat key)\n'),
        ("a.py", 'token = "[CLS]"\nurl = f"https://{user}:{password}@host?key={key}"\nf(password=password, a=1)\n'),
    ],
)
def test_a_file_without_secrets_is_unchanged(name, text):
    assert scrub_file(name, text, (), is_config=name != "a.py") == text


@pytest.mark.parametrize(("name", "text"), [("a.yaml", "password: [q7z\n"), ("a.toml", "[secrets]\nmine = 'q7z'")])
def test_a_file_that_cannot_be_cleaned_is_left_out(name, text):
    assert scrub_file(name, text, (), is_config=True) is None


def test_the_command_line():
    arguments = ["a={credentials: {b: two q7z}}", "--headers", '{"Cookie": "a q7z"}', "m=s3://k:q7z@b", "seed=1"]
    scrubbed = scrub_command(arguments, ())
    assert "q7z" not in str(scrubbed)
    assert scrubbed[-2:] == [f"m={NOT_STORED}", "seed=1"]
