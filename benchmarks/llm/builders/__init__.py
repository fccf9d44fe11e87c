"""What writes each language model. These modules import torch, so only the peers run them."""
