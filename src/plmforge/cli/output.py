"""Results as people read them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plmforge.support.wording import metric_text

SHOWN_CHANGES = 5


def print_metrics(metrics: Mapping[str, float | None]) -> None:
    for name, value in metrics.items():
        print(f"{name:<21} {metric_text(value, name, 2):>7}")


def print_comparison(found: Mapping[str, Any]) -> None:
    points = [f"{100 * found[key]:+.2f}" for key in ("difference", "low", "high")]
    verdict = (
        "No clear difference" if found["verdict"] == "unclear" else f"It is {found['verdict']}"
    )
    print(
        f"\nAgainst {found['model']}: {found['metric']} {found['old']:.2%} to {found['new']:.2%}, "
        f"{points[0]} points (95% interval {points[1]} to {points[2]}). {verdict}."
    )
    print(f"{len(found['changed']):,} answers changed. --json lists them all.")
    for change in "worse", "better":
        print(f"{found[change]:,} got {change}{':' if found[change] else '.'}")
        for row in [row for row in found["changed"] if row["change"] == change][:SHOWN_CHANGES]:
            old, new, text = (row[key][:60] for key in ("old", "new", "text"))
            print(f"  row {row['row']}: {old!r} to {new!r}: {text!r}")


def print_saved(report: Mapping[str, Any], out: str, also: str = "") -> None:
    print(f"Saved {out} after {report['seconds']:.0f} s{also}. See {Path(out, 'report.html')}.")


def print_labels(table: Mapping[str, Mapping[str, float]]) -> None:
    width = max(map(len, map(repr, table)), default=0)
    if table:
        print(f"\n{'':{width}}  precision   recall       f1    count")
    for name, own in table.items():
        shares = "".join(f"{own[key]:9.2%}" for key in ("precision", "recall", "f1"))
        print(f"{name!r:{width}}  {shares}{own['count']:9,}")


def print_report(report: Mapping[str, Any], out: str) -> None:
    if "compression" in report:
        print_compression(report["compression"])
    print_saved(report, out)
    if "loss_before" in report:
        rows, before = report["rows"]["dev"], report["loss_before"]
        print(f"On {rows:,} held-out rows{f' (the loss began at {before:.3f})' if before else ''}:")
        print_metrics(report["metrics"])
        return
    for name, own in report.get("tasks", {"": report}).items():
        metric, rows, beside = own["metric"], own["rows"], ""
        print_coverage(own)
        if baseline := report["baseline"]:
            part = f" (from {baseline['rows']:,} rows)" if baseline["rows"] < rows["train"] else ""
            beside = f" TF-IDF baseline{part}: {baseline[metric]:.2%}."
        elif not name:
            beside = f" With the encoder frozen: {report['history'][0]['metric']:.2%}."
        score = f"{own['metrics'][metric] or 0:.2%}"
        print(
            f"{name}{': ' * bool(name)}{metric} on {rows['dev']:,} held-out rows: {score}.{beside}"
        )


def print_coverage(report: Mapping[str, Any]) -> None:
    if (metrics := report["metrics"]).get("coverage"):
        print(
            f"Scores under {report['threshold']:.3f} get no label: coverage "
            f"{metrics['coverage']:.1%}, precision {metrics['precision']:.1%}."
        )


def print_compression(report: Mapping[str, Any]) -> None:
    candidates, rows, metric = report["candidates"], report["rows"], report["metric"]
    width = max(len(candidate["name"]) for candidate in candidates)
    if "tokens_per_second" in candidates[0]:
        _print_writers(report, width)
        return
    print(f"  {'':{width}}  {metric:>8}   texts/s      ms      MB")
    for candidate in candidates:
        print(
            f"{'*' if candidate['chosen'] else ' '} {candidate['name']:{width}}"
            f"  {candidate['score']:{max(8, len(metric))}.2%}"
            f"  {candidate['texts_per_second']:8,.0f}"
            f"  {candidate['latency_ms']:6.2f}  {candidate['bytes'] / 1e6:6.1f}"
        )
    print(f"Measured on {rows['choice']:,} rows, with {report['threads']} threads. * is saved.")
    [chosen] = [candidate for candidate in candidates if candidate["chosen"]]
    for candidate in candidates:
        if (check := candidate["check"]) and check["high"] > report["max_drop"]:
            print(f"{candidate['name']} failed its check: it may lose {check['high']:.2f}.")
    if len(candidates) == 1:
        print("The source runs in int8 already. This copy leaves out its fp32 weights.")
        return
    if not (check := chosen["check"]):
        print(
            f"No faster model fits a drop of {report['max_drop']:g}, so the source's own answers "
            "are kept. A larger --max-drop, more rows or more --time may help."
        )
        return
    speedup, worst = chosen["texts_per_second"] / candidates[0]["texts_per_second"], report["worst"]
    print(
        f"It is {speedup:.1f} times as fast as the source. On {rows['check']:,} other rows it "
        f"loses {check['drop']:.2f} points ({check['low']:.2f} to {check['high']:.2f}; each end "
        "holds with 80% confidence)."
    )
    if worst:
        print(
            f"Worst class: {worst['name']!r} loses {worst['drop']:.1f} on {worst['rows']:,} rows."
        )


def _print_writers(report: Mapping[str, Any], width: int) -> None:
    print(f"  {'':{width}}  {report['metric']:>11}     drop  at most  tokens/s      MB")
    for each in report["candidates"]:
        print(
            f"{'*' if each['chosen'] else ' '} {each['name']:{width}}  {each['score']:11.3f}"
            f"  {each['drop']:7.2f}  {each['high']:7.2f}  {each['tokens_per_second']:8,.0f}"
            f"  {each['bytes'] / 1e6:6.1f}"
        )
    unit = "percent" if report["metric"] == "perplexity" else "points"
    print(f"Measured on {report['rows']:,} rows. Drops are in {unit}. * is saved.")


def print_pretraining(report: Mapping[str, Any], out: str) -> None:
    tokens = report["tokens"]
    print_saved(report, out, f" and {tokens['trained']:,} tokens")
    print(
        f"Loss on {tokens['dev']:,} held-out tokens: {report['metrics']['loss']:.3f}, "
        f"from {report['loss_before']:.3f}."
    )


def print_vocabulary(result: Mapping[str, Any], out: str) -> None:
    extended = "added" in result
    added = f", {result['added']:,} of them new" if extended else ""
    before = f"{result['tokens_per_word_before']:.3f} before, " if extended else ""
    print(f"Saved {out}, with {result['size']:,} tokens{added}.")
    print(f"Tokens per word: {before}{result['tokens_per_word']:.3f}{' after' * extended}.")
