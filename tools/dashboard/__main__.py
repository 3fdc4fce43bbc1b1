"""Rewrites the shipped dashboard and alert rules: `python -m tools.dashboard`."""

from tools.dashboard import SHIPPED
from tools.dashboard.alerts import render_alert_rules
from tools.dashboard.layout import render_dashboard

for name, text in (("dashboard.json", render_dashboard()), ("alerts.yml", render_alert_rules())):
    (SHIPPED / name).write_text(text, encoding="utf-8")
    print(f"wrote {SHIPPED / name}")
