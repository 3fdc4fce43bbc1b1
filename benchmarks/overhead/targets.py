"""Sums a run up against the speed targets."""

from statistics import median

from benchmarks.overhead.tables import header

# What is measured, its limit if it has one, and whether the median or the worst row is held to it.
TARGETS = {
    "call": ("Added per call / official", 0.7, median),
    "feature": ("The same, with a scope, a budget, install() or a socket", 0.7, median),
    "peers": ("Added per call / the cheapest peer", 1, max),
    "stream chunk": ("Added per chunk / official", 0.05, max),
    "socket chunk": ("The same, on a socket", 0.05, max),
    "small vote": ("Small vote / nine bare calls", 1.2, max),
    "large vote": ("Large vote / nine bare calls", None, max),
    "field vote": ("Vote by field / nine bare calls", None, max),
    "command": ("Command / `import openai`", 1.5, max),
    "import": ("Import with openai / openai alone", 1.15, max),
}


def summarise(ratios):
    """`ratios` holds a target's name, a row's label and its ratio."""
    header("Targets", ["Measure", "Rows", "Median", "Worst", "Worst row", "Target", "Met"])
    for name, (title, limit, judged) in TARGETS.items():
        if rows := {label: ratio for target, label, ratio in ratios if target == name}:
            worst, target, met = max(rows, key=rows.get), "-", "-"
            if limit:
                target = f"{'median' if judged is median else 'worst'} {limit}"
                met = "yes" if judged(rows.values()) <= limit else "no"
            figures = f"{median(rows.values()):.3f} | {rows[worst]:.3f}"
            print(f"| {title} | {len(rows)} | {figures} | {worst} | {target} | {met} |")
