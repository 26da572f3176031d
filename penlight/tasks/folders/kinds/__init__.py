"""One file for each kind of model. Only its `build` may import torch or transformers."""
