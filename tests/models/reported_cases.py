"""Small models, each standing for one kind of fault in PyTorch -> TFLite conversion.

Every public function returns a Case. Call torch.manual_seed first for repeatable weights.
The right answer is what the eager model returns on `args`, and then on `other_args`.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim


@dataclass
class Case:
    model: nn.Module
    args: tuple
    kwargs: dict = field(default_factory=dict)
    dynamic_shapes: Any = None
    other_args: tuple | None = None


# ---- Constants and arithmetic that can go wrong silently ----


def non_contiguous_constants():
    """A chain of matrix products whose same-shaped weights are transposed views of one table."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            for i, block in enumerate(torch.randn(12, 16, 16) / 4):
                self.register_buffer(f"mix{i}", block.t())

        def forward(self, x):
            for mix in self.buffers():
                x = (x @ mix).tanh() + x
            return x

    return Case(M().eval(), (torch.randn(2, 16),))


def biasless_deconv_then_batchnorm():
    """A transposed convolution without bias, then a batch norm with non-trivial statistics."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.ConvTranspose2d(3, 5, 2, stride=2, bias=False)
            self.norm = nn.BatchNorm2d(5)
            self.norm.running_mean.copy_(torch.linspace(-2, 3, 5))
            self.norm.running_var.copy_(torch.linspace(0.5, 2, 5))

        def forward(self, x):
            return self.norm(self.up(x)).relu()

    return Case(M().eval(), (torch.randn(1, 3, 4, 5),))


def grouped_deconv_uneven_padding():
    """A grouped transposed convolution with per-axis stride, padding and output padding."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.ConvTranspose2d(6, 9, (2, 3), (1, 2), (0, 1), (0, 1), groups=3)

        def forward(self, x):
            return self.up(x)

    return Case(M().eval(), (torch.randn(1, 6, 4, 7),))


def reductions_to_scalar():
    """Sum and maximum over all elements, returned as rank-0 outputs."""

    class M(nn.Module):
        def forward(self, x):
            return x.square().sum(), x.max()

    return Case(M().eval(), (torch.randn(3, 5),))


def add_and_sub_with_alpha():
    """Addition and subtraction that use the optional alpha multiplier."""

    class M(nn.Module):
        def forward(self, a, b):
            return torch.add(a, b, alpha=0.25), torch.sub(a, b, alpha=3)

    return Case(M().eval(), (torch.randn(2, 6), torch.randn(2, 6)))


def fractional_resize():
    """Nearest and bilinear resizing by factors that do not divide the size."""

    class M(nn.Module):
        def forward(self, x):
            near = F.interpolate(x, scale_factor=1.5, mode="nearest")
            smooth = F.interpolate(x, scale_factor=1.5, mode="bilinear")
            return near, smooth

    return Case(M().eval(), (torch.randn(1, 2, 5, 7),))


def streaming_state_in_buffer():
    """A filter that keeps its history in a buffer; other_args is the next chunk of the stream."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(2, 3, 3)
            self.register_buffer("history", torch.zeros(1, 2, 2))

        def forward(self, chunk):
            joined = torch.cat([self.history, chunk], -1)
            self.history.copy_(joined[..., -2:])
            return self.conv(joined)

    return Case(M().eval(), (torch.randn(1, 2, 5),), other_args=(torch.randn(1, 2, 5),))


# ---- Conversion failures ----


def channel_amax_between_convs():
    """Spatial attention: a maximum over channels sits between two convolutions."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Conv2d(3, 6, 3, padding=1)
            self.gate = nn.Conv2d(1, 1, 3, padding=1)

        def forward(self, x):
            y = self.stem(x)
            return y * self.gate(y.amax(1, keepdim=True)).sigmoid()

    return Case(M().eval(), (torch.randn(1, 3, 6, 7),))


def half_precision_model():
    """A convolutional model whose weights and input are already float16."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(2, 4, 3)
            self.head = nn.Linear(4, 3)

        def forward(self, x):
            return self.head(self.conv(x).relu().mean((2, 3)))

    return Case(M().half().eval(), (torch.randn(1, 2, 6, 6).half(),))


def video_conv_and_pool():
    """A 3-D convolution followed by 3-D max pooling."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv3d(2, 3, 3, padding=1)

        def forward(self, clip):
            return F.max_pool3d(self.conv(clip).relu(), 2)

    return Case(M().eval(), (torch.randn(1, 2, 4, 6, 6),))


def cache_write_at_position():
    """One decoding step that writes a row into a key cache at a position given as input."""

    class M(nn.Module):
        def forward(self, cache, row, position):
            return cache.index_copy(2, position, row)

    cache, row = torch.randn(1, 2, 6, 4), torch.randn(1, 2, 1, 4)
    return Case(M().eval(), (cache, row, torch.tensor([1])), other_args=(cache, row, torch.tensor([5])))


# ---- Graphs that delegates and microcontrollers refuse, or that run slowly ----


def grouped_query_head_repeat():
    """Attention in which two key/value heads are expanded to serve six query heads."""

    class M(nn.Module):
        def forward(self, q, kv):
            shared = kv.unsqueeze(2).expand(-1, -1, 3, -1, -1).flatten(1, 2)
            return (q @ shared.mT).softmax(-1) @ shared

    return Case(M().eval(), (torch.randn(1, 6, 5, 4), torch.randn(1, 2, 5, 4)))


def stock_encoder_layer_with_padding_mask():
    """The built-in transformer encoder layer with a boolean key padding mask."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)

        def forward(self, x, padding):
            return self.layer(x, src_key_padding_mask=padding)

    return Case(M().eval(), (torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])))


def strided_slice_stem():
    """A detector stem that stacks the four pixel phases taken with step-2 slices."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(12, 4, 1)

        def forward(self, x):
            return self.conv(torch.cat([x[:, :, r::2, c::2] for r in (0, 1) for c in (0, 1)], 1))

    return Case(M().eval(), (torch.randn(1, 3, 6, 8),))


def pixel_shuffle_upsampler():
    """A sub-pixel upsampler: convolution, then pixel shuffle."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 12, 3, padding=1)

        def forward(self, x):
            return F.pixel_shuffle(self.conv(x), 2)

    return Case(M().eval(), (torch.randn(1, 3, 4, 5),))


def per_channel_prelu():
    """A per-channel PReLU between convolutions."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Conv2d(2, 4, 3), nn.PReLU(4), nn.Conv2d(4, 2, 1))
            self.net[1].weight.data = torch.tensor([0.1, -0.3, 0.6, 1.4])

        def forward(self, x):
            return self.net(x)

    return Case(M().eval(), (torch.randn(1, 2, 6, 6),))


def speech_frontend_group_norm():
    """A waveform convolution followed by an affine group norm with one channel per group."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(1, 6, 8, stride=4, bias=False)
            self.norm = nn.GroupNorm(6, 6)
            nn.init.normal_(self.norm.weight)
            nn.init.normal_(self.norm.bias)

        def forward(self, wave):
            return F.gelu(self.norm(self.conv(wave[:, None])))

    return Case(M().eval(), (torch.randn(1, 64),))


def argmax_then_gather():
    """Pick one row per sample with argmax and gather, so int64 appears only inside the graph."""

    class M(nn.Module):
        def forward(self, scores, features):
            best = scores.argmax(1)
            return features.gather(1, best[:, None, None].expand(-1, 1, 4))

    return Case(M().eval(), (torch.randn(2, 7), torch.randn(2, 7, 4)))


def global_pool_between_convs():
    """Squeeze-and-excite: global average pooling that should stay one pooling or mean op."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Conv2d(3, 6, 3)
            self.gate = nn.Conv2d(6, 6, 1)

        def forward(self, x):
            y = self.body(x)
            return y * self.gate(F.adaptive_avg_pool2d(y, 1)).sigmoid()

    return Case(M().eval(), (torch.randn(1, 3, 8, 8),))


def conv1d_stack_layout():
    """Three biased 1-D convolutions in a row, which need a transpose only at each end."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(
                nn.Conv1d(3, 6, 3), nn.ReLU(), nn.Conv1d(6, 6, 3, dilation=2), nn.ReLU(), nn.Conv1d(6, 2, 3)
            )

        def forward(self, x):
            return self.net(x)

    return Case(M().eval(), (torch.randn(1, 3, 20),))


def lstm_with_explicit_state():
    """A 32-step LSTM that takes and returns its state; unrolling makes the graph grow with length."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.LSTM(3, 5, batch_first=True)

        def forward(self, x, h, c):
            y, (h, c) = self.rnn(x, (h, c))
            return y, h, c

    return Case(M().eval(), (torch.randn(1, 32, 3), torch.randn(1, 1, 5), torch.randn(1, 1, 5)))


# ---- Dynamic shapes ----


def dynamic_batch_cnn():
    """A small classifier with batch norm and pooling, and a dynamic batch size."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(
                nn.Conv2d(3, 4, 3, padding=1),
                nn.BatchNorm2d(4),
                nn.ReLU(),
                nn.MaxPool2d(2),
                nn.AdaptiveAvgPool2d(1),
                nn.Flatten(),
                nn.Linear(4, 3),
            )

        def forward(self, x):
            return self.net(x)

    return Case(
        M().eval(),
        (torch.randn(2, 3, 8, 8),),
        dynamic_shapes=({0: Dim("batch", max=32)},),
        other_args=(torch.randn(5, 3, 8, 8),),
    )


def dynamic_sequence_text_encoder():
    """Embeddings, layer norm and attention with a dynamic number of tokens."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(20, 8)
            self.places = nn.Embedding(32, 8)
            self.norm = nn.LayerNorm(8)

        def forward(self, ids):
            x = self.norm(self.words(ids) + self.places(torch.arange(ids.shape[1])))
            heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
            return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)

    return Case(
        M().eval(),
        (torch.randint(20, (1, 6)),),
        dynamic_shapes=({1: Dim("tokens", min=2, max=32)},),
        other_args=(torch.randint(20, (1, 11)),),
    )


# ---- Inputs and outputs ----


def keyword_inputs_dict_outputs():
    """Keyword inputs and a dict result, all of one shape, with names out of alphabetical order."""

    class M(nn.Module):
        def forward(self, signal, *, offset, gain):
            return {"scaled": signal * gain, "moved": signal - offset, "both": signal * gain - offset}

    return Case(M().eval(), (torch.randn(2, 3),), kwargs={"offset": torch.randn(2, 3), "gain": torch.randn(2, 3)})


def twelve_inputs_twelve_outputs():
    """More than ten inputs and outputs of one shape, so sorting names as text reorders them."""

    class M(nn.Module):
        def forward(self, *states):
            return tuple(s * (i + 2) for i, s in enumerate(states))

    return Case(M().eval(), tuple(torch.randn(1, 3) for _ in range(12)))


# ---- Audio ----


def stft_power_spectrogram():
    """A power spectrogram from torch.stft with a window shorter than the transform."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("window", torch.hann_window(12))

        def forward(self, wave):
            return torch.stft(wave, 16, 4, 12, self.window, return_complex=True).abs().square()

    return Case(M().eval(), (torch.randn(1, 64),))


# ---- Detection ----


def sorted_matrix_nms():
    """Fixed-size suppression: sort boxes by score and zero those overlapped by a better one."""

    class M(nn.Module):
        def forward(self, boxes, scores):
            scores, order = scores.sort(descending=True)
            low, high = boxes[order].split(2, -1)
            area = (high - low).prod(-1)
            common = (torch.minimum(high[:, None], high) - torch.maximum(low[:, None], low)).clamp(min=0).prod(-1)
            overlap = (common / (area[:, None] + area - common)).triu(1)
            return torch.where(overlap.amax(0) < 0.3, scores, 0.0), order

    corner = torch.rand(8, 2)
    return Case(M().eval(), (torch.cat([corner, corner + 0.7], -1), torch.rand(8)))


def score_threshold_filter():
    """Boolean-mask selection, so the number of output rows depends on the data."""

    class M(nn.Module):
        def forward(self, boxes, scores):
            return boxes[scores > 0.5]

    boxes = torch.rand(5, 4)
    return Case(
        M().eval(),
        (boxes, torch.tensor([0.9, 0.1, 0.7, 0.2, 0.3])),
        other_args=(boxes, torch.tensor([0.1, 0.8, 0.7, 0.6, 0.9])),
    )


def flow_warp_grid_sample():
    """Bilinear grid sampling with some points outside the image."""

    class M(nn.Module):
        def forward(self, image, grid):
            return F.grid_sample(image, grid, align_corners=False)

    return Case(M().eval(), (torch.randn(2, 3, 5, 6), torch.rand(2, 4, 4, 2) * 2.6 - 1.3))


def box_decode_by_slice_assignment():
    """A detection head that rewrites slices in place; pixel sizes and scores share one output."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(4, 7)

        def forward(self, x):
            out = self.head(x)
            out[..., :2] = out[..., :2] * 320
            out[..., 2:4] = out[..., 2:4].exp() * 32
            out[..., 4:].sigmoid_()
            return out

    return Case(M().eval(), (torch.randn(1, 6, 4),))


# ---- Control flow ----


def branch_on_input_value():
    """torch.cond chooses between two layers from the input's mean."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud = nn.Linear(4, 3)
            self.quiet = nn.Linear(4, 3)

        def forward(self, x):
            return torch.cond(x.mean() > 0, lambda v: self.loud(v), lambda v: self.quiet(v).tanh(), (x,))

    return Case(M().eval(), (torch.rand(2, 4) + 0.1,), other_args=(-torch.rand(2, 4) - 0.1,))


def loop_until_small():
    """torch.while_loop halves a vector until it is small; the trip count depends on the data."""

    class M(nn.Module):
        def forward(self, x):
            return torch.while_loop(
                lambda n, v: v.abs().sum() > 1, lambda n, v: (n + 1, v / 2), (torch.zeros((), dtype=torch.int32), x)
            )

    return Case(M().eval(), (torch.tensor([1.0, -2.0, 0.5]),), other_args=(torch.tensor([40.0, 9.0, -3.0]),))
