"""Results as people read them."""

from collections.abc import Mapping
from typing import Any


def print_metrics(metrics: Mapping[str, float | None]) -> None:
    for name, value in metrics.items():
        print(f"{name:<18} {'none' if value is None else f'{value:7.2%}'}")


def print_report(report: Mapping[str, Any], out: str) -> None:
    metric, rows, metrics = report["settings"]["metric"], report["rows"], report["metrics"]
    print(f"Saved {out} after {report['seconds']:.0f} s.")
    if metrics.get("coverage"):
        print(
            f"Scores under {report['threshold']:.3f} get no label: coverage "
            f"{metrics['coverage']:.1%}, precision {metrics['precision']:.1%}."
        )
    baseline = report["baseline"]
    part = f" (from {baseline['rows']:,} rows)" if baseline["rows"] < rows["train"] else ""
    print(
        f"{metric} on {rows['dev']:,} held-out rows: {metrics[metric]:.2%}. "
        f"TF-IDF baseline{part}: {baseline[metric]:.2%}."
    )
