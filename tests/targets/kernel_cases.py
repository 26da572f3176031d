"""A small model for each builtin that we write, and for each kind of fault that a runtime has shown."""

import torch
import torch.nn.functional as F
from torch import nn


class Function(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)
        self.eval()

    def forward(self, *args):
        return self.function(*args, **self.parts)


def _between_layers(function, channels=6):
    """Six channels leave the GPU two of padding, and the layers give each scheme something to quantize."""

    def forward(x, first, last):
        return last(function(first(x)))

    parts = {"first": nn.Conv2d(4, 6, 1), "last": nn.Conv2d(channels, 8, 1)}
    return Function(forward, **parts), (torch.randn(1, 4, 8, 8),)


def _layers(shape, *layers):
    return nn.Sequential(*layers).eval(), (torch.randn(shape),)


def _of(function, *args, **parts):
    return Function(function, **parts), args


def _positive(x):
    return x.abs() * torch.linspace(0.5, 1, 6).view(6, 1, 1) + torch.linspace(0.5, 1, 6).view(6, 1, 1)


_IMAGE_OPS = {
    "abs": torch.abs,
    "add": lambda x: x + x.tanh(),
    "sub": lambda x: x.sigmoid() - x,
    "mul": lambda x: x * x.sigmoid(),
    "div": lambda x: x / _positive(x),
    "neg": lambda x: -x.tanh(),
    "square": torch.square,
    "squared_difference": lambda x: (x - x.sigmoid()) ** 2,
    "pow": lambda x: _positive(x) ** -1.5,
    "exp": torch.exp,
    "log": lambda x: _positive(x).log(),
    "sqrt": lambda x: (_positive(x) - 0.25).sqrt(),
    "rsqrt": lambda x: _positive(x).rsqrt(),
    "sin_cos": lambda x: x.sin() + x.cos(),
    "tanh": torch.tanh,
    "relu": lambda x: x.tanh().relu() + F.relu6(x.sin() * 9) + F.hardtanh(x.cos() * 2),
    "leaky_relu": lambda x: F.leaky_relu(x, 0.2),
    "prelu": lambda x: F.prelu(x, torch.linspace(0.1, 0.6, 6)),
    "elu": F.elu,
    "gelu": lambda x: F.gelu(x) + F.gelu(x, approximate="tanh"),
    "hard_swish": F.hardswish,
    "maximum": lambda x: torch.maximum(x, x.sigmoid()) + torch.minimum(x, x.tanh()),
    "select": lambda x: torch.where(x > 0, x, x.tanh()),
    "comparisons": lambda x: x * ((x >= 0) & (x < 9) | ~(x <= 9)),
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "mean": lambda x: x + x.mean((2, 3), keepdim=True) + x.mean(1, keepdim=True),
    "sum": lambda x: x + x.sum(3, keepdim=True),
    "reduce_max": lambda x: x + x.amax(1, keepdim=True) + x.amin(2, keepdim=True),
    "reduce_prod": lambda x: x.sigmoid().prod(2, keepdim=True),
    "cumsum": lambda x: x.cumsum(3),
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "average_pool": lambda x: F.avg_pool2d(x, 2),
    "resize_nearest": lambda x: F.interpolate(x, scale_factor=2),
    "resize_bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "pad": lambda x: F.pad(x.tanh(), (1, 2, 0, 1)).sigmoid(),
    "mirror_pad": lambda x: F.pad(x, (1, 2, 2, 1), mode="reflect"),
    "slice": lambda x: x[:, :, 1:7, ::3],
    "concatenate": lambda x: torch.cat([x, x.tanh()], 2),
    "split": lambda x: torch.sub(*x.chunk(2, 3)),
    "transpose": lambda x: x + x.mT,
    "reverse": lambda x: x.flip(2),
    "gather": lambda x: x[:, :, torch.tensor([3, 0, 7, 3])],
    "broadcast": lambda x: x.tanh().mean(2, keepdim=True).expand(-1, -1, 3, -1),
    "batch_matmul": lambda x: x @ x.tanh().mT,
    "gram_matrix": lambda x: x @ x.mT,
    "nan_to_num": torch.nan_to_num,
    "group_norm": lambda x: F.group_norm(x, 2),
}
_MEAN, _STD = torch.tensor([0.5, 0.45, 0.4]), torch.tensor([0.23, 0.22, 0.21])


def _convolution_of_a_constant():
    table = torch.randn(1, 64, 16, 16)
    return _of(lambda x, conv: x + conv(table), torch.randn(1, 48, 16, 16), conv=nn.Conv2d(64, 48, 1))


KERNELS = {name: lambda function=function: _between_layers(function) for name, function in _IMAGE_OPS.items()} | {
    "linear_relu": lambda: _layers((1, 64), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64)),
    "three_row_head": lambda: _layers((2, 128), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 3)),
    "linear_of_a_sequence": lambda: _layers((2, 5, 64), nn.Linear(64, 70), nn.ReLU6(), nn.Linear(70, 9)),
    "convolutions": lambda: _layers((1, 3, 9, 9), nn.Conv2d(3, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 64, 3, groups=2)),
    "strided_shortcut": lambda: _layers((2, 8, 7, 8), nn.Conv2d(8, 32, 1, 2)),
    "grouped_mixer": lambda: _layers((1, 16, 4, 4), nn.Conv2d(16, 32, 1, groups=2)),
    "dilated": lambda: _layers((2, 8, 9, 9), nn.Conv2d(8, 8, 3, dilation=2), nn.Conv2d(8, 8, 3, 2, groups=8)),
    "depthwise": lambda: _layers((1, 8, 6, 6), nn.Conv2d(8, 128, 1), nn.Conv2d(128, 128, 3, groups=128)),
    "depthwise_multiplier": lambda: _layers((1, 8, 6, 6), nn.Conv2d(8, 16, 3, groups=8)),
    "transposed": lambda: _layers((1, 32, 6, 6), nn.ConvTranspose2d(32, 8, 3, 2), nn.ReLU()),
    "depth_to_space": lambda: _layers((1, 8, 6, 6), nn.Conv2d(8, 12, 1), nn.PixelShuffle(2)),
    "attention": lambda: _layers((1, 8, 64), nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)),
    "embedding": lambda: (
        nn.Sequential(nn.Embedding(200, 64), nn.Linear(64, 64)).eval(),
        (torch.randint(200, (1, 6)),),
    ),
    "constant_matmul": lambda: _of(
        lambda x, head: x @ head.weight.view(2, 64, 40), torch.randn(2, 5, 64), head=nn.Linear(64, 80)
    ),
    "recurrent": lambda: _of(lambda x, rnn: rnn(x)[0], torch.randn(3, 1, 32), rnn=nn.LSTM(32, 32)),
    "rounding": lambda: _of(
        lambda x: x.floor() + x.ceil() + x.round() + x.sign() + x % 3, torch.arange(-6, 6.0).view(2, 6) + 0.25
    ),
    "arg_max": lambda: _of(lambda x: x.argmax(1) - x.argmin(1), torch.randperm(12).view(2, 6).float()),
    "extremes_of_one_sign": lambda: _of(
        lambda x: ((-x).amax(-1), x.amin(-1), x.prod(-1), (-9 * x).softmax(-1)), torch.rand(1, 2, 6) + 1
    ),
    "large_vocabulary": lambda: (nn.Embedding(5000, 32), (torch.tensor([[4999, 2049, 3]]),)),
    "positions_from_mask": lambda: _of(
        lambda mask: mask.cumsum(-1).float(), torch.randint(2, (1, 12), dtype=torch.int32)
    ),
    "camera_normalization": lambda: _of(
        lambda x, conv: conv(((x - _MEAN) / _STD).permute(0, 3, 1, 2)),
        torch.rand(1, 16, 16, 3),
        conv=nn.Conv2d(3, 8, 3),
    ),
    "logarithm_into_reductions": lambda: _of(
        lambda x, head: (x.log().sum(-1), x.log().softmax(-1), head(x.rsqrt()), x.log() @ (1 / x).mT),
        torch.rand(1, 5, 6) + 0.5,
        head=nn.Linear(6, 4),
    ),
    "transposed_operands": lambda: _of(lambda a, b: (a @ b.mT, a.mT @ b), *torch.randn(2, 1, 3, 5, 6)),
    "convolution_of_a_constant": _convolution_of_a_constant,
    "rank_six_broadcast": lambda: _of(torch.mul, torch.randn(2, 1, 3, 1, 2, 1), torch.randn(1, 3, 1, 2, 1, 4)),
    "top_k": lambda: _of(lambda x, head: head(x).topk(3).values, torch.randn(2, 32), head=nn.Linear(32, 16)),
    "scatter": lambda: _of(
        lambda x, at: torch.zeros(5, 4).index_add(0, at, x), torch.randn(3, 4), torch.tensor([4, 0, 4])
    ),
    "update_slice": lambda: _of(
        lambda x, at: torch.ones(1, 5, 4).index_copy(1, at, x), torch.randn(1, 1, 4), torch.tensor([3])
    ),
    "atan2": lambda: _of(torch.atan2, torch.randn(2, 6), torch.rand(2, 6) + 1),
    "conv_3d": lambda: _layers((1, 4, 4, 5, 5), nn.Conv3d(4, 8, 3)),
}

_SEEN = (torch.arange(8) < 5).float().view(1, 1, 1, 8)
_LOWEST = torch.finfo(torch.float32).min
_ROWS = torch.tensor([[0.0], [1e-3], [1], [50], [1e4]])

HALF = {
    "mish": lambda: _of(F.mish, torch.randn(1, 4, 6, 8) * 10),
    "softplus": lambda: _of(lambda x: (F.softplus(x), F.logsigmoid(x)), torch.randn(1, 4, 6, 8) * 10),
    "softplus_by_hand": lambda: _of(
        lambda x: (torch.log(1 + x.exp()), x * x.exp().log1p().tanh()), torch.randn(1, 4, 6, 8) * 10
    ),
    "rms_norm": lambda: _of(lambda x: F.rms_norm(x, (64,)), torch.randn(5, 64) * _ROWS),
    "rms_norm_by_hand": lambda: _of(
        lambda x: x / (x.pow(2).mean(-1, keepdim=True) + 1e-8).sqrt(), torch.randn(5, 64) * _ROWS
    ),
    "layer_norm": lambda: _of(lambda x: F.layer_norm(x, (64,), eps=1e-12), torch.randn(1, 5, 64) * _ROWS),
    "group_norm": lambda: _layers((1, 4, 8, 8), Function(lambda x: x * 500), nn.GroupNorm(2, 4)),
    "instance_norm": lambda: _layers(
        (1, 3, 300, 300), Function(lambda x: x * 500 + 200), nn.InstanceNorm2d(3, affine=True)
    ),
    "normalize": lambda: _of(lambda x: F.normalize(x, dim=-1), torch.randn(5, 64) * _ROWS),
    "cosine_similarity": lambda: _of(lambda x: F.cosine_similarity(x, x.abs() + x), torch.randn(5, 64) * _ROWS / 4),
    "deviation": lambda: _of(lambda x: (x.std(1), x.norm(dim=1)), torch.randn(4, 64) * 300),
    "guarded_logarithm": lambda: _of(lambda x: (x.relu() + 1e-10).log(), torch.arange(-6, 6.0).view(2, 6)),
    "additive_mask": lambda: _of(
        lambda x, seen: (x + (1 - seen) * _LOWEST).softmax(-1), torch.randn(1, 2, 8, 8), _SEEN
    ),
    "mask_as_input": lambda: _of(F.scaled_dot_product_attention, *torch.randn(3, 1, 2, 8, 16), (1 - _SEEN) * _LOWEST),
    "filled_mask": lambda: _of(
        lambda x, seen: x.masked_fill(seen * seen.mT == 0, _LOWEST).softmax(-1), torch.randn(1, 2, 8, 8), _SEEN
    ),
    "boolean_mask": lambda: _of(
        lambda q, seen: F.scaled_dot_product_attention(q, q.tanh(), q.sin(), seen * seen.mT > 0),
        torch.randn(1, 2, 8, 16),
        _SEEN,
    ),
    "masked_maximum": lambda: _of(lambda x, seen: (x + (1 - seen) * -1e9).amax(-1), torch.randn(1, 2, 8, 8), _SEEN),
    "causal_attention": lambda: _of(
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *torch.randn(3, 1, 2, 8, 16)
    ),
}
"""Inputs and answers fit float16, but a step between them need not."""


def build(cases, name):
    torch.manual_seed(0)
    model, args = cases[name]()
    for weight in (p for p in model.parameters() if p.ndim > 1):  # so that a scale for each channel matters
        weight.detach().mul_(torch.linspace(0.5, 1.5, len(weight)).view(-1, *[1] * (weight.ndim - 1)))
    return model, args
