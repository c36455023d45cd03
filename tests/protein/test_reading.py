import gzip
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accel_trainer.errors import DataError
from accel_trainer.protein import SAMPLE_PROTEINS, read_sequences, read_table, split_table
from tests.protein.samples import proteins

CLEAN = ">a first é\nMKVLAAGIEQ\n>b\nBJOUXZHW\n"
EXPECTED = [("a", "MKVLAAGIEQ"), ("b", "BJOUXZHW")]


def write(content, name="input"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read(content, name="input", **options):
    return list(read_sequences(write(content, name), **options))


FASTA_FORMS = {
    "clean": CLEAN,
    "wrapped": ">a\nMKVL\nAAGI\nEQ\n>b\nBJOU\nXZHW\n",
    "crlf": CLEAN.replace("\n", "\r\n"),
    "bare cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "blank lines": "\n\n" + CLEAN.replace("\n", "\n \n\n"),
    "comments": "Sequence\n# b > a\n>a\n;one > two\nMKVLA\n#two\nAGIEQ\n!three\n>b\nBJOUXZHW\n",
    "lower case": CLEAN.lower(),
    "spaces and numbers": "> a\n  1 MKVLA\u00a0AG\t7\n  8 IEQ \n  >b\n1BJOU XZHW8\n",
    "final stop": ">a\nMKVLAAGIEQ*\n>b\nBJOU XZHW\n*--\n",
    "gaps": ">a\n--MKV.LAAGIEQ\n>b\nBJOU-XZHW\n",
    "gzip": gzip.compress(CLEAN.encode()),
    "joined without a newline": ">a\nMKVLAAGIEQ>b\nBJOUXZHW",
    "joined with marks": "\ufeff>a\r\nMKVLAAGIEQ\r\n\ufeff>b\nBJOUXZHW\n\x1a",
    "joined gzips": gzip.compress(b">a\nMKVLAAGIEQ\n") + gzip.compress(b">b\nBJOUXZHW\n"),
    "joined utf-16": ">a\nMKVLAAGIEQ\n".encode("utf-16") + ">b\nBJOUXZHW\n".encode("utf-16"),
    "a3m": "#8\t1\n>ss_pred\nCCHH\n>ss_conf\n9876\n>a_consensus\nxxxx\n>a\nMKVLAAGIeq\n\0>b\nBJOUXZHW\n\0",
    "comma": "id,sequence\na,MKVLAAGIEQ\nb,BJOUXZHW\n",
    "semicolon": "ID;Sequence;Tm\r\na;mkvlaagieq;1,5\r\nb;BJOUXZHW*;2\r\n",
    "tab": " Entry \tPROTEIN SEQUENCE\tnote\na\tMKVLA AGIEQ\tx, y\nb\tBJOUXZHW\n".encode("utf-16"),
    "titles": "sep=,\nSequence,,\n\n,id,seq\n,,\n,a,MKVLAAGIEQ\n\n# a note\n,b,BJOUXZHW\n,,\n",
    "quotes": 'kd,id,sequence\n>100,"a", "MKVLA\nAGIEQ"\n"1,5",b,BJOUXZHW',
    "units": "id,sequence,tm\n,(aa),°C\na,MKVLAAGIEQ,54\nb,BJOUXZHW,61\n",
    "units under the numbers alone": "id;sequence;kd\n;;nM\na;MKVLAAGIEQ;0,5\nb;BJOUXZHW;2\n",
    "joined tables": "\ufeffid,sequence\na,MKVLAAGIEQ\n\ufeffid,sequence\nb,BJOUXZHW\n",
} | {
    encoding: CLEAN.encode(encoding)
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "cp1252", "mac-roman")
}


@pytest.mark.parametrize("form", FASTA_FORMS)
def test_every_form_reads_as_the_clean_file(form, caplog):
    assert read(FASTA_FORMS[form]) == EXPECTED
    assert not caplog.records


def test_repeated_and_empty_ids_are_kept():
    assert read(">\nMK\n>x\nEF\n>x\nEF\n") == [("", "MK"), ("x", "EF"), ("x", "EF")]


def test_annotation_names_mean_annotations_only_in_alignments():
    content = ">Consensus\nMK\n>aa_dssp2\nMK\n>sa_1\nEF\n>q\nMK\n>SA_0012\nMR\n"
    assert [record.id for record in read(content, "family.a3m")] == ["q", "SA_0012"]
    assert len(read(content, "proteins.fasta")) == 5


def test_an_a3m_in_lower_case_is_not_ragged():
    assert read(">q\nmkv\n>h\nm-llv\n", "a.a3m") == [("q", "MKV"), ("h", "MLLV")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.fa", ">ok\nMK\n>bad x\nMK*\nVL\n", r"line 4, record 'bad': a '\*'"),
        ("a.fa", ">ok\r\nMK\r\n\r\n>bad\r\nMK\r\nV$L\r\n", r"line 6, record 'bad': '\$' at column 2"),
        ("a.fa", ">ok\nMK>bad\nMK0V\n", "line 3, record 'bad': '0' at column 3"),
        ("a.fa", ">ok\nMK\n>bad\nMé\n", "line 4, record 'bad': 'é'"),
        ("a.fa", ">ok\nMK\n>bad\nMKTAYIAKQR\nP2 phosphatase domain 2\nGGSWY\n", "line 5, record 'bad': 'P2 .*lost its"),
        ("a.fa", ">bad\nMKTAYIAKQR\nseq2\nGGSWYHEF\n>ok\nMK\n", "line 3, record 'bad': 'seq2' .*lost its"),
        ("a.fa", "# title\n>bad\n>ok\nMK\n", "line 2, record 'bad': it has no residues"),
        ("a.fa", ">ok\nMK\n>bad\n---", "line 3, record 'bad': it has no residues"),
        ("a.fa", "MKVLE" * 12 + "\n>ok\nMK\n", "line 1, record '': a sequence stands above"),
        ("a.a3m", ">ok\nMK\n>bad\nM-kV\n", "line 3, record 'bad': the alignment is ragged, with 3 .* 2"),
        ("a.csv", "title\nid,sequence\nok,MK\n\nbad,\n", "line 5, record 'bad': it has no residues"),
        ("a.csv", "id,sequence\nok,MK\nbad,nan\n", "line 3, record 'bad': it has no residues"),
        ("a.csv", "id,sequence\nok,MK\n,Total\n", "line 3, record '': 'Total' looks like the label"),
        ("a.csv", "id,sequence,y\nbad,MK,1,5\nok,MK,2\n", "line 2, record 'bad': the row has 4 cells"),
    ],
)
def test_bad_records_are_located_or_skipped_and_counted(name, content, message, caplog):
    with pytest.raises(DataError, match=f"{name}, {message}"):
        read(content, name)
    assert read(content, name, skip_invalid=True) == [("ok", "MK")]
    assert "skipped 1 invalid" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"MKVL\n", "no line starts with '>'"),
        (b"id,sequence\n", "no usable sequence"),
        (b"sequence,Sequence\nMK,MK\n", "two columns"),
        (b'sequence,note\nMK,"open\nVL,x\n', "line 2: a quote is never closed"),
        (b"PK\x03\x04", "spreadsheet"),
        (b">P1;CRAB\nALPHA CRYSTALLIN\nMDITIHN*\n", "PIR"),
        (gzip.compress(CLEAN.encode())[:-9], "gzip is damaged"),
    ],
    ids=range(8),
)
def test_unusable_files(content, message):
    with pytest.raises(DataError, match=message):
        read(content, skip_invalid=True)


@pytest.mark.parametrize(
    ("start", "filler", "message"),
    [
        (b">a\n", b"A", "line 2: the line is longer"),
        (b">a\n", b"\0", "line 2: the line is longer"),
        (b">a\n", b"\r", "limit"),
        (b">a\n", b"MKVLEQH\n", "line 1: the record is larger"),
        (b"sequence\n", b" " * 1023 + b"\n", "the limit"),
    ],
    ids=range(5),
)
def test_limits_stop_a_huge_gzip_early(start, filler, message):
    mebibyte = gzip.compress(filler * (2**20 // len(filler)))
    with pytest.raises(DataError, match=message):  # reading on would reach the damage at the end
        read(gzip.compress(start) + mebibyte * 16 + b"damage", skip_invalid=True)


@pytest.mark.parametrize(("newline", "indent"), [("\n", ""), ("\r\n", ""), ("\r", " ")])
def test_records_and_line_numbers_across_blocks(newline, indent, monkeypatch):
    monkeypatch.setattr("accel_trainer.protein.text._BLOCK_BYTES", 7)
    monkeypatch.setattr("accel_trainer.protein.fasta.MAX_RECORD_BYTES", 100)
    sequences = proteins(50)
    content = "".join(f"{indent}>p\n{text[:5]}\n{text[5:]}\n" for text in sequences).replace("\n", newline)
    assert [record.sequence for record in read(content)] == sequences
    with pytest.raises(DataError, match="line 152,"):
        read(content + ">bad\nM$")


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (">gene\nATGGCGTACGTTAGCNNA\n", "looks like DNA"),
        (">peptide\nMet-Lys-Val-Leu\n", "three-letter codes"),
        (">a\nMKTAYIAKQR\nkinase\nGGSWYHEF\n", "line 3, 'kinase') have a line that is read as residues"),
        (">a\nMKTAYIAKQR\nHYPOTHETICAL PROTEIN\nGGSWYHEF\n", "if it is a header"),
        (">a\nSequence unavailable\n", "look like placeholders"),
        *(
            (f"id,sequence\na,{text}\n", "look like placeholders")
            for text in ("WT", "not determined", "TBD", "Lysozyme")
        ),
        ("id,sequence\na,MKTAYIAKQR truncated\n", "if it is a note"),
        ('id,sequence\na,"heavy chain\nMKTAYIAKQR"\n', "if it is a note"),
        ("sequence,mutation\nMKTAY,K2A\n", "without the changes in 'mutation'"),
        ("sequence,mutated_sequence\nMK,MR\n", "not from 'mutated_sequence'"),
    ],
)
def test_a_likely_misreading_gets_a_warning(content, warning, caplog):
    assert len(read(content)) == 1
    assert warning in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "sequence,Target\nMK,0.5\nEF,-1234.5\n",
        "sequence;TARGET\nMK;0,5\nEF;-1.234,5\n",
        'sequence,target\nMK,"0,5"\nEF,"\u22121 234,5"\n',
        "sequence\ttarget\nMK\t5E-1\nEF\t-1,234.5\n",
    ],
)
def test_numbers_in_tables(content):
    assert read_table(write(content), ["target"]) == [
        {"sequence": "MK", "target": 0.5},
        {"sequence": "EF", "target": -1234.5},
    ]


@pytest.mark.parametrize(("cell", "cause"), [("1,234", "decimal comma or"), ("n.d.", "not a finite"), ("", "empty")])
def test_doubtful_numbers_are_never_guessed(cell, cause):
    path = write(f"sequence\ty\nMK\t2\nEF\t{cell}\n")
    with pytest.raises(DataError, match=f"line 3.*{cause}"):
        read_table(path, ["y"])
    assert read_table(path, ["y"], skip_invalid=True) == [{"sequence": "MK", "y": 2}]


@pytest.mark.parametrize("name", ["mutant_sequence", "mutated_sequence", "designed"])
def test_the_mutants_column_is_read_when_the_sequence_column_repeats_the_wild_type(name, caplog):
    path = write(f"sequence,{name}\nMKTAYIAKQR,MATAYIAKQR\nMKTAYIAKQR,MKGAYIAKQR\n")
    assert [row["sequence"] for row in read_table(path)] == ["MATAYIAKQR", "MKGAYIAKQR"]
    assert "repeats the wild type" in caplog.text
    assert [row["sequence"] for row in read_table(path, column="sequence")] == ["MKTAYIAKQR"] * 2
    assert "all 2 rows have the same sequence" in caplog.text


def test_an_unrelated_second_chain_is_not_taken_for_the_mutant(caplog):
    assert read("sequence,light\nEVQLVESG,DIQMTQSP\nEVQLVESG,DIVMTQSP\n") == [("1", "EVQLVESG"), ("2", "EVQLVESG")]
    assert not caplog.records


def test_labels_lose_their_gaps_with_the_sequence(caplog):
    assert read_table(write("sequence,ss3\nMK-TAY,CC-HHH\n")) == [{"sequence": "MKTAY", "ss3": "CCHHH"}]
    assert not caplog.records
    read_table(write("sequence,ss3\nMK-TAY,CCEHHH\n"))
    assert "lose gaps that 'ss3' does not have" in caplog.text


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("split", ["train", "valid", "test"]),
        ("Set", ["Training", "DEV", "Test set"]),
        ("usage", ["train", "val", "holdout"]),
        ("set;validation", ["train;FALSCH", "train;WAHR", "test;"]),
        ("set;validation", ["train;", "train;VRAI", "test;FAUX"]),
        ("is_test;validation", ["0;0", "0;1", "1;0"]),
        ("is_train;validation", ["TRUE;FALSE", "FALSE;TRUE", "FALSE;FALSE"]),
    ],
)
def test_a_tables_own_split(columns, cells):
    rows = read_table(
        write(f"sequence;{columns}\n" + "".join(f"MK{'VLE'[n]};{cell}\n" for n, cell in enumerate(cells)))
    )
    assert split_table(rows) == {"train": rows[:1], "validation": rows[1:2], "test": rows[2:]}


def test_an_unclear_split_is_never_guessed():
    assert split_table([{"set": "kinases"}, {"set": "lipases"}]) is None
    with pytest.raises(DataError, match="row 2: 'tset'"):
        split_table([{"split": "train"}, {"split": "tset"}])
    with pytest.raises(DataError, match=r"row 1: 'maybe'.*TRUE or FALSE"):
        split_table([{"set": "train", "validation": "maybe"}])


def test_a_named_sequence_column():
    assert read("Heavy Chain,sequence\nEVQL,MK\n", column="heavy_chain") == [("1", "EVQL")]


PIECES = [*(bytes([byte]) for byte in b'>\n\r\0*-.,;\t"# 1Mk\xff\xef'), b"\n>", b"sequence", b"\xff\xfe", b"\x1f\x8b"]


@settings(max_examples=400)
@given(st.sampled_from([b"", b">a\nM", b"id,sequence\na,M"]), st.lists(st.sampled_from(PIECES)), st.booleans())
def test_any_bytes_give_clean_records_or_our_error(start, pieces, is_alignment):
    with suppress(DataError):
        for record in read(start + b"".join(pieces), "a.a3m" if is_alignment else "a", skip_invalid=True):
            assert record.sequence.isascii() and record.sequence.isalpha() and record.sequence.isupper()


def test_the_bundled_sample():
    assert len({record.sequence for record in read_sequences(SAMPLE_PROTEINS)}) == 2000
    assert SAMPLE_PROTEINS.stat().st_size < 600_000
