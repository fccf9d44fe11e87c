"""Train the model of `epkit demo`, and save it with the images that training did not see.

Needs torch and scikit-learn: `.venv-peers/bin/python tools/scripts/train_demo.py`.
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

FOLDER = Path(__file__).parents[1] / "src" / "epkit_tools" / "_demo"
EPOCHS = 30
DARKEST = 16


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images, unseen_images, labels, unseen_labels = train_test_split(
        digits.images[:, None], digits.target, test_size=0.2, random_state=0, stratify=digits.target
    )
    x, y = torch.tensor(images / DARKEST, dtype=torch.float32), torch.tensor(labels)
    network = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )
    optimizer = torch.optim.Adam(network.parameters(), lr=3e-3)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(x[batch]), y[batch]).backward()
            optimizer.step()

    torch.onnx.export(
        nn.Sequential(*network, nn.Softmax(dim=1)).eval(),
        (x[:1],),
        FOLDER / "digits.onnx",
        input_names=["images"],
        output_names=["probabilities"],
        dynamic_axes={"images": {0: "batch"}, "probabilities": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
    np.savez_compressed(
        FOLDER / "digits.npz",
        images=(unseen_images / DARKEST).astype(np.float32),
        labels=unseen_labels.astype(np.uint8),
    )


if __name__ == "__main__":
    main()
