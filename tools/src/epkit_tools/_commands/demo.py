"""`epkit demo`."""

from pathlib import Path

from epkit_tools import _arguments as shared, _terminal

_FOLDER = Path(__file__).parents[1] / "_demo"
_SHOWN = 6
_SHADES = " .:*#"


def demo(providers: shared.Providers = None) -> None:
    """Read handwritten digits with a small model that comes with epkit."""
    import numpy as np

    from epkit_tools._timing import measure

    with np.load(_FOLDER / "digits.npz") as data:
        images, labels = data["images"], data["labels"]
    with shared.open_session(_FOLDER / "digits.onnx", providers) as session:
        (probabilities,) = session.run(None, {"images": images})
        one = measure(lambda: session.run(None, {"images": images[:1]}), seconds=0.2)
        every = measure(lambda: session.run(None, {"images": images}), seconds=0.2)
        placement = session.placement

    predictions = probabilities.argmax(axis=1)
    _terminal.say(("Predictions", "bold"), " for handwritten digits that the model has not seen")
    shades = np.rint(images[:_SHOWN, 0] * (len(_SHADES) - 1)).astype(int)
    for rows in shades.transpose(1, 0, 2):
        _terminal.say(" ".join("".join(_SHADES[shade] for shade in row).ljust(12) for row in rows))
    captions = (f"{row.argmax()} ({row.max():.0%})" for row in probabilities[:_SHOWN])
    _terminal.say(" ".join(caption.ljust(12) for caption in captions))
    right = predictions == labels
    _terminal.say(f"{right.sum()} of {right.size} are right ({right.mean():.1%}).")
    _terminal.say(("Data: E. Alpaydin and C. Kaynak, UCI Machine Learning Repository.", "dim"))

    _terminal.say()
    _terminal.say(("Placement", "bold"))
    _terminal.table(
        ["node", "operator", "provider"],
        ([node.name, node.op, node.provider or ""] for node in placement.nodes),
    )

    _terminal.say()
    _terminal.say(("Timing", "bold"), ", medians")
    _terminal.say(f"1 image: {_terminal.duration(one.median)}")
    _terminal.say(f"{len(images)} images: {_terminal.duration(every.median)}")
    _terminal.say()
    _terminal.say("For your own model: epkit run MODEL.onnx, epkit explain MODEL.onnx")
