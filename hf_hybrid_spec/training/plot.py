"""An evaluation as a picture."""

import io

from matplotlib.figure import Figure
from sklearn.metrics import precision_recall_curve

from hf_hybrid_spec.training.evaluate import THRESHOLD, Evaluation


def png(evaluation: Evaluation) -> bytes:
    figure = Figure(figsize=(12, 4), layout="constrained")
    finding, calibration, speed = figure.subplots(1, 3)
    calibration.plot([0, 1], [0, 1], color="grey", linestyle="--", linewidth=1)
    for index, (name, result) in enumerate(evaluation.results.items()):
        colour = f"C{index}"
        quality = result.quality
        if quality.reached.any():
            precision, recall, _ = precision_recall_curve(quality.reached, quality.payoffs)
            finding.plot(recall, precision, color=colour)
        if result.reliability is not None:
            calibration.plot(*result.reliability.T[:2], color=colour, marker="o")
        bars = speed.bar(name, result.figures()["speed"] or 0, color=colour)
        speed.bar_label(bars, fmt="%.2fx")
    finding.set(title=f"Drafts that reach {THRESHOLD} tokens", xlabel="recall", ylabel="precision")
    calibration.set(title="Chance of acceptance", xlabel="predicted", ylabel="observed")
    speed.set(title="Simulated speed over plain decoding")
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()
