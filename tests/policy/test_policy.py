import re
import time

import pytest

from reasoning_guard import BudgetExceededError, Policy, PolicyError, report
from tests.rig import Rig

FILE = """
[defaults]
on_invalid = "repair"
effort = "high"

[routes."reports/*"]
max_cap = 9000
budget = { usd = 50, per = "day" }

[routes."reports/eu/*"]
max_cap = 8000

[routes."reports/eu/q[1]"]
max_effort = "low"
"""


def load(tmp_path, content):
    path = tmp_path / "guard.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Policy.load(path)


def test_tables_are_layered_from_the_least_specific_to_the_exact_name(tmp_path):
    policy = load(tmp_path, FILE)
    exact = policy.resolve_route("reports/eu/q[1]")
    assert (exact.rules.on_invalid, exact.rules.max_cap, exact.rules.max_effort) == ("repair", 8000, "low")
    assert (exact.budgets[0].name, policy.resolve_route("reports/us").rules.max_cap) == ("reports/*", 9000)
    assert policy.resolve_route("reports/eu/q1").rules.max_effort is None
    assert policy.resolve_route("other").rules == policy.defaults


def test_an_inherited_effort_yields_to_a_routes_max_effort():
    rig = Rig(effort="high", routes={"r": {"max_effort": "low"}})
    assert report(rig.ask(client=rig.client.route("r"))).effort == "low"


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        assert load(tmp_path, f"# für Köln\n{FILE}".replace("\n", "\r\n").encode(encoding)) == load(tmp_path, FILE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[routes.triage]\nefort = "low"', "routes.triage.efort: unknown key. Did you mean 'effort'?"),
        ('[routes."a/*"]\neffort = "Hihg"', """routes."a/*".effort: 'Hihg' is not allowed. Did you mean 'high'?"""),
        ('[route.triage]\neffort = "low"', "route: unknown key. Did you mean 'routes'?"),
        ('effort = "low"', "effort: unknown key. It belongs under [defaults]"),
        ('[defaults]\nmax_cap = "8.000"', "defaults.max_cap: should be a valid integer, not 8.0"),
        ("[defaults]\nstop_loops = True", "(at line 2, column 14), at 'True'. It must be TOML"),
        ("[defaults]\nmax_cap = 8", "defaults.max_cap: should be greater than or equal to 16"),
        ("[defaults]\nbudget = 5", "defaults.budget: should be a table"),
        ("[defaults]\nbudget = { usd = 5 }", "defaults.budget.per: is required"),
        ('[defaults]\nbudget = { usd = 5, per = "days" }', "Did you mean 'day'?"),
        (
            '[defaults]\nvote = { ladder = [{ modle = "x" }] }',
            "defaults.vote.ladder.0.modle: unknown key. Did you mean 'model'",
        ),
        ('[defaults]\nvote = { rule = "betta" }', "defaults.vote.rule: 'betta' is not allowed. Did you mean 'beta'?"),
        ('[defaults]\neffort = "high"\nmax_effort = "low"', "must be in ascending order"),
        ('[models.x]\nlike = "gpt-6.2-sool"', "Did you mean 'gpt-6.2-sol'?"),
        ('[models.x]\nefforts = ["lo"]', "models.x.efforts.0: 'lo' is not allowed. Did you mean 'low'?"),
        ('[hosts."http://h/v1"]\nlike = "olama"', "Did you mean 'ollama'?"),
        ("[defaults]\neffort = low", "line 2"),
        (b"\xff\xfe[\0d", "encoding is not"),
        ("#" * 1_000_001, "larger than 1,000,000 bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_error_names_the_file_the_key_and_the_closest_value(tmp_path, content, message):
    with pytest.raises(PolicyError, match=rf"guard\.toml: .*{re.escape(message)}"):
        load(tmp_path, content)


def test_choices_ignore_letter_case_and_scalars_can_be_quoted_but_free_text_is_kept(tmp_path):
    text = """```toml
[routes."Caf\xa0É"]  # the tenant's route
\xa0\xa0effort\xa0=\xa0"LOW"
mode = "Observe"
model = "LOW"
max_cap = "8000"
stop_loops = "False"
effort_budgets = { High = 900 }
budget = { usd = "12.5", per = "Day" }
vote = { rule = "Fixed", choices = ["High", "1"], ladder = [{ effort = "None" }] }
```"""
    expected = {
        "effort": "low",
        "mode": "observe",
        "model": "LOW",
        "max_cap": 8000,
        "stop_loops": False,
        "effort_budgets": {"high": 900},
        "budget": {"usd": 12.5, "per": "day"},
        "vote": {"rule": "fixed", "choices": ("High", "1"), "ladder": ({"effort": "none"},)},
    }
    assert load(tmp_path, text).model_dump(exclude_unset=True) == {"routes": {"Caf\xa0É": expected}}


def test_a_missing_file_and_a_wrong_mapping_are_policy_errors(tmp_path):
    with pytest.raises(PolicyError, match=r"nowhere\.toml: No such file"):
        Policy.load(tmp_path / "nowhere.toml")
    with pytest.raises(PolicyError, match="Did you mean 'effort'"):
        Policy(defaults={"efort": "low"})


def test_models_that_are_like_each_other_are_refused():
    with pytest.raises(PolicyError, match="like"):
        Policy(models={"a": {"like": "b"}, "b": {"like": "a"}})


def test_an_edit_takes_effect_and_a_broken_one_keeps_the_last_good_policy(tmp_path, monkeypatch, caplog):
    path, rig, clock, skipped = tmp_path / "guard.toml", Rig(), time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock() + skipped[0])
    path.write_text('[defaults]\neffort = "low"')
    client = rig.new_client(policy=path, store=None)

    def get_effort_after(content):
        path.write_text(content) if content is not None else path.unlink()
        skipped[0] += 2
        return report(rig.ask(client=client, model="gpt-6.2-sol")).effort

    assert get_effort_after('[defaults]\neffort = "high"') == "high"
    for broken in ("[defaults", "", '[defaults]\nbudget = { usd = 1, per = "day" }', None):
        assert get_effort_after(broken) == "high"
    assert get_effort_after("[defaults]") == "medium"
    assert [rig.metric("policy_reloads_total", result=result) for result in ("applied", "rejected")] == [2, 4]
    assert caplog.text.count("kept the last good policy") == 4


@pytest.mark.parametrize("written", ["", "[defaults]\n", "[defaults]\nbudget = { us"])
def test_a_half_written_file_removes_no_budget_from_an_old_client_or_a_new_one(written, tmp_path, monkeypatch):
    path, rig, clock, skipped = tmp_path / "guard.toml", Rig(), time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock() + skipped[0])
    path.write_text('[defaults]\nbudget = { usd = 0, per = "day" }')
    client = rig.new_client(policy=path)
    path.write_text(written)
    skipped[0] += 2
    for each in (client, rig.new_client(policy=path)):
        with pytest.raises(BudgetExceededError):
            rig.ask(client=each, model="gpt-6.2-sol")

    path.write_text("[defaults]  # no budget")
    rig.new_client(policy=path)
    skipped[0] += 11
    assert report(rig.ask(client=client, model="gpt-6.2-sol")).outcome == "completed"


def test_an_empty_file_is_an_error_for_the_first_client_with_a_store(tmp_path):
    (path := tmp_path / "guard.toml").touch()
    with pytest.raises(PolicyError, match="the file is empty"):
        Rig().new_client(policy=path)
