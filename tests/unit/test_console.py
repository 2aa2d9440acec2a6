from types import SimpleNamespace

from opdiff.report.console import _grouped


def finding(dtype, verdict):
    row = {"source": "", "op_name": "model", "transform": "none", "dtype": dtype}
    return SimpleNamespace(row=row, fault={"verdict": verdict, "cause": "accuracy", "blame": "neither"})


def test_dtypes_share_a_line_and_verdicts_do_not():
    findings = [finding("float32", "fusion"), finding("bfloat16", "fusion"), finding("bfloat16", "")]
    assert _grouped(findings) == [findings[:2], findings[2:]]
