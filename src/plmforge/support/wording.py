"""Numbers as people read them."""

SHARES = (
    "accuracy f1 precision recall coverage error match mcc spearman pearson r2 @10 bleu chrf rouge"
)


def metric_text(value: float | None, name: str, digits: int = 1) -> str:
    if value is None:
        return "none"
    if any(word in name for word in SHARES.split()):
        return f"{value:.{digits}%}"
    return f"{value:.4g}" if name in ("rmse", "mae") else f"{value:.3f}"
