"""The stored document of a study."""

import json

import pytest
from pydantic import ValidationError

from reasoning_guard.reports import Setting
from reasoning_guard.shadows.bounds import GapCounts
from reasoning_guard.shadows.evidence import Cusum, Evidence, KindCounts, PairedTotals
from reasoning_guard.shadows.schema import decode_study, encode_study
from reasoning_guard.shadows.study import Study, StudyConfig

DOCUMENT = (
    b'{"terms":[[{"model":"a","effort":"low"},{"model":"b","effort":null}],0.02,true],'
    b'"evidence":[{"setting":{"model":"a","effort":"low"},"gaps":[1,20,3],"route_agreed":19,"uncompared":4,'
    b'"usd":[21,0.5,0.1],"tokens":[22,900.0,200.0],"seconds":[23,9.0,2.0],'
    b'"has_one_price":false,"is_proven":true,"is_ruled_out":false,"alarms":[[0.025,3.0,30.0,0.9,4.5,true]],'
    b'"agreement_deficit":1.5,"is_last_unmatched":true,"kinds":{"a-b":[27,3,-0.5]}}],'
    b'"choice":{"model":"a","effort":"low"},"setbacks":2,"route_calls":126.0,"first_at":10.0,"last_at":70.0}'
)
OPTIONAL_KEYS = {"agreement_deficit", "is_last_unmatched", "kinds"}


@pytest.mark.parametrize(("is_proven", "expected"), [(True, KindCounts(28, 4, -0.5)), (False, None)])
def test_a_proof_that_was_stored_without_kinds_applies_to_any_kind(is_proven, expected):
    document = json.loads(DOCUMENT)
    stored = {key: value for key, value in document["evidence"][0].items() if key not in OPTIONAL_KEYS}
    document["evidence"] = [stored | {"is_proven": is_proven}]
    study = decode_study(encode_study(decode_study(json.dumps(document).encode())))
    assert study.evidence[0].get_kind_counts("a-b") == expected


def test_each_field_has_its_stored_key_and_position():
    setting = Setting("a", "low")
    evidence = Evidence(
        setting=setting,
        gaps=GapCounts(losses=1, ties=20, wins=3),
        agreement_count=19,
        uncompared_count=4,
        usd=PairedTotals(calls=21, route=0.5, candidate=0.1),
        tokens=PairedTotals(calls=22, route=900, candidate=200),
        seconds=PairedTotals(calls=23, route=9, candidate=2),
        is_proven=True,
        detectors=(
            Cusum(slack=0.025, min_threshold=3, variance_factor=30, statistic=0.9, threshold=4.5, is_alarmed=True),
        ),
        agreement_deficit=1.5,
        is_last_unmatched=True,
        kinds=frozendict({"a-b": KindCounts(calls=27, uncompared=3, gap_sum=-0.5)}),
    )
    config = StudyConfig(candidates=(setting, Setting("b")), tolerance=0.02, adopts=True)
    study = Study(config, (evidence,), choice=setting, rollback_count=2, route_call_count=126, first_at=10, last_at=70)
    assert (encode_study(study), decode_study(DOCUMENT)) == (DOCUMENT, study)


@pytest.mark.parametrize(
    "select_object",
    [lambda study: study, lambda study: study["evidence"][0], lambda study: study["choice"]],
    ids=["study", "evidence", "setting"],
)
def test_a_missing_or_unknown_key_is_an_error(select_object):
    for key in select_object(json.loads(DOCUMENT)).keys() - OPTIONAL_KEYS:
        document = json.loads(DOCUMENT)
        del select_object(document)[key]
        with pytest.raises(ValidationError, match=f"{key}\n  Field required"):
            decode_study(json.dumps(document).encode())

    document = json.loads(DOCUMENT)
    select_object(document)["unknown"] = 1
    with pytest.raises(ValidationError, match="unknown\n  Extra inputs"):
        decode_study(json.dumps(document).encode())
