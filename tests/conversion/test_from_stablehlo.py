"""StableHLO from another producer converts, and gives that producer's answers."""

import numpy as np
import pytest

import penlight
from penlight import MlirLowered
from penlight.converter.stablehlo.modules import parse_module
from penlight.support.quiet import import_quietly
from tests.cli.support import cli_fixture  # noqa: F401
from tests.support import assert_close

pytestmark = pytest.mark.slow
jax = import_quietly("jax")
jnp, lax = jax.numpy, jax.lax
RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def exported(function, *args):
    return jax.export.export(jax.jit(function, keep_unused=True))(*args).mlir_module_serialized


def check(function, *args, **options):
    edge = penlight.convert(MlirLowered.from_stablehlo(exported(function, *args), **options), args)
    assert edge.report.parity.ok
    assert_close(edge(*args), jax.tree.map(np.asarray, jax.tree.leaves(jax.jit(function)(*args))))
    return edge


W1, B1, W2, TABLE = noise(8, 16), noise(16), noise(16, 8), noise(30, 8)
FILTER, DEPTHWISE = noise(3, 3, 3, 8), noise(3, 3, 1, 8)
NHWC = ("NHWC", "HWIO", "NHWC")


def mlp(x):
    return jax.nn.relu(x @ W1 + B1) @ W2


def convolutional(image):
    x = jax.nn.relu(lax.conv_general_dilated(image, FILTER, (1, 1), "SAME", dimension_numbers=NHWC) + B1[:8])
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = lax.conv_general_dilated(x, DEPTHWISE, (1, 1), "VALID", dimension_numbers=NHWC, feature_group_count=8)
    return lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 1, 1, 1), "VALID") / 4


def attention(ids):
    x = jax.nn.standardize(jnp.asarray(TABLE)[ids])
    heads = (x @ W1).reshape(*ids.shape, 2, 8)
    mixed = jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).reshape(*ids.shape, 16)
    return jax.nn.log_softmax(jax.nn.gelu(mixed, approximate=False) @ W2)


def recurrent(xs):
    return lax.scan(lambda h, x: (jnp.tanh(mlp(h) * 0.1 + x),) * 2, jnp.zeros((2, 8)), xs)


def test_an_mlp_becomes_two_fused_layers():
    assert check(mlp, noise(4, 8)).report.op_counts == {"FULLY_CONNECTED": 2}


def test_a_convolutional_net_gets_the_builtins_and_no_transpose():
    counts = check(convolutional, noise(1, 12, 10, 3)).report.op_counts
    assert counts.keys() - {"MUL"} == {"CONV_2D", "MAX_POOL_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D"}


def test_attention_over_embeddings():
    assert check(attention, RANDOM.integers(30, size=(2, 5), dtype=np.int32)).report.op_counts["GATHER"] == 1


def test_a_scan_is_a_loop_whose_weights_are_constants():
    counts = check(recurrent, noise(6, 2, 8)).report.op_counts
    assert (counts["WHILE"], counts["FULLY_CONNECTED"]) == (1, 2)


@pytest.mark.parametrize("function", [mlp, lambda x: jax.nn.softmax(x, 0).reshape(-1)[1:] + jnp.arange(x.size - 1)])
def test_symbolic_shapes_stay_dynamic_until_they_are_fixed(function):
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), "f4")
    lowered = MlirLowered.from_stablehlo(exported(function, symbolic), input_names=["x"])
    edge, x = penlight.load(lowered.to_flatbuffer()), noise(7, 8)

    assert_close(edge(x), np.asarray(function(x)))
    assert_close(penlight.load(lowered.specialize(x=(7, 8)).to_flatbuffer())(x), np.asarray(function(x)))


UNARY = """abs cbrt ceil cos exp expm1 floor negative sign sin tan tanh isfinite round arctan arcsinh sinh cosh"""
BINARY = """add subtract multiply divide maximum minimum fmod remainder arctan2 less less_equal equal not_equal"""
BITWISE = """bitwise_and bitwise_or bitwise_xor floor_divide remainder fmod"""
KINDS = {
    "elementwise": lambda a, b, i: [
        *(getattr(jnp, name)(a) for name in UNARY.split()),
        *(getattr(jnp, name)(a, b[0]) for name in BINARY.split()),
        *(f(abs(a)) for f in (jnp.log, jnp.log1p, jnp.sqrt, lax.rsqrt, lax.lgamma)),
        *(f(a) for f in (lax.logistic, lax.erf, lax.round, jax.nn.softplus, jax.nn.gelu)),
        *(abs(a) ** b, jnp.clip(a, -0.5, b), jnp.where(a > b, a, 2.0), (a * 3).astype("int32"), (a > 0) ^ (b > 0)),
    ],
    "integers": lambda a, b, i: [
        *(getattr(jnp, name)(i * 37 - 50, -7) for name in BITWISE.split()),
        *(f(i * 37 - 50, i) for f in (lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical)),
        *(~i, lax.population_count(i - 2), lax.clz(i - 1), lax.bitcast_convert_type(a, "int32"), i @ i, i**3),
    ],
    "movement": lambda a, b, i: [
        *(a.T, a[::-1, 1::2], jnp.concatenate([a, b], 1), jnp.tile(a, (2, 1)), a.reshape(5, 4), jnp.roll(a, 2, 1)),
        *(lax.pad(a, 3.0, [(1, -1, 1), (0, 2, 0)]), jnp.tril(a), lax.optimization_barrier(a)),
        *(lax.dynamic_slice(a, (i[0], i[1]), (2, 3)), lax.dynamic_update_slice(a, b[:2, :2], (i[1], i[0]))),
        lax.broadcast_in_dim(a, (4, 2, 5), (0, 2)),
    ],
    "indexing": lambda a, b, i: [
        *(a[i], a[:, i], a[i, i], jnp.take_along_axis(a, i[None].T, 1), a.at[i + 2].get(mode="fill", fill_value=9)),
        jax.vmap(lambda row, place: lax.dynamic_slice(row, (place,), (2,)))(a, i),
        *(getattr(a.at[i], name)(b) for name in ("add", "multiply", "max", "min")),
        *(a.at[i[:2] + 1, 1].set(7.0), jax.ops.segment_sum(a, i, 3)),
    ],
    "reductions": lambda a, b, i: [
        *(f(a, 1) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.var, jnp.cumsum)),
        *(jnp.any(a > 1, 0), jnp.all(a > -1), lax.cummax(a, 1, reverse=True), jnp.cumprod(a, 0)),
        *(lax.reduce(a, 0.0, jnp.hypot, (0, 1)), lax.reduce(i, 5, lax.add, (0,)), lax.cumlogsumexp(a, 1)),
        lax.reduce_window(a, jnp.inf, lax.min, (2, 2), (1, 2), "SAME", window_dilation=(2, 1)),
        lax.reduce_window(a, 0.0, lambda x, y: x + y + x * y, (2, 3), (1, 1), "VALID"),
    ],
    "sorting": lambda a, b, i: [
        *(jnp.sort(a, 0), jnp.argsort(a), jnp.argsort(i, descending=True), *lax.top_k(a, 2)),
        *lax.sort((jnp.round(a), b), num_keys=2),
    ],
    "products": lambda a, b, i: [
        *(jnp.einsum("ij,ij->i", a, b), jnp.einsum("ij,kl->ljki", a, b), jnp.convolve(a[0], b[0, :3])),
        lax.conv_transpose(a[None, :, :, None], FILTER[:, :, :1], (2, 2), "SAME"),
        lax.conv_general_dilated(a[None, None], b[None, None, :2, :2], (1, 2), [(1, 0), (0, 2)], rhs_dilation=(2, 1)),
    ],
    "control": lambda a, b, i: [
        lax.cond(a[0, 0] > 0, jnp.sin, jnp.cos, b),
        *(lax.switch(place, [jnp.sin, jnp.cos, jnp.tanh], a) for place in i),
        lax.while_loop(lambda x: abs(x).sum() > 1, lambda x: x / 2, a),
        lax.fori_loop(0, i[0], lambda n, x: x + n * b, a),
    ],
}


@pytest.mark.parametrize("kind", KINDS)
def test_ops_give_jaxs_answers(kind):
    check(KINDS[kind], noise(4, 5), noise(4, 5), np.array([3, 0, 3, 1], np.int32))


TEXT = """
func.func @main(%a: tensor<3x3xf64>, %b: tensor<3x2xf64>) -> (tensor<3x3xf64>, tensor<3x2xf64>, tensor<2x3xf64>) {
  %l = stablehlo.cholesky %a, lower = true : tensor<3x3xf64>
  %x = "stablehlo.triangular_solve"(%l, %b) {left_side = true, lower = true, unit_diagonal = false,
    transpose_a = #stablehlo<transpose TRANSPOSE>} : (tensor<3x3xf64>, tensor<3x2xf64>) -> tensor<3x2xf64>
  %t = stablehlo.broadcast_in_dim %b, dims = [1, 0] : (tensor<3x2xf64>) -> tensor<2x3xf64>
  %e = chlo.erf %t : tensor<2x3xf64> -> tensor<2x3xf64>
  %c = stablehlo.constant dense<[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]> : tensor<2x3xbf16>
  %w = stablehlo.convert %c : (tensor<2x3xbf16>) -> tensor<2x3xf64>
  %m = stablehlo.multiply %e, %w : tensor<2x3xf64>
  %s = stablehlo.dot %l, %a : (tensor<3x3xf64>, tensor<3x3xf64>) -> tensor<3x3xf64>
  return %s, %x, %m : tensor<3x3xf64>, tensor<3x2xf64>, tensor<2x3xf64>
}
"""


def test_text_in_other_float_types_computes_in_float32():
    a, b = np.eye(3) * 3 + 1, noise(3, 2).astype(np.float64)
    lower = np.linalg.cholesky(a)

    edge = penlight.convert(MlirLowered.from_stablehlo(TEXT, input_names=["a", "b"]), (a, b))

    expected = lower @ a, np.linalg.solve(lower.T, b), np.asarray(lax.erf(b.T)) * [[1, 2, 3], [4, 5, 6]]
    assert_close(edge(a, b=b), expected)
    assert "computes in float32" in edge.report.notes[0]


def test_every_form_of_a_module_gives_one_file_and_a_bundle_holds_no_path(tmp_path):
    x = noise(4, 8)
    vhlo = exported(mlp, x)
    (tmp_path / "m.vhlo").write_bytes(vhlo)
    lowered = MlirLowered.from_stablehlo(vhlo)
    lowered.save(tmp_path / "bundle")
    forms = [tmp_path / "m.vhlo", parse_module(vhlo), lowered.get_text(True), lowered.module_bytecode]

    files = {
        each.to_flatbuffer()
        for each in (MlirLowered.load(tmp_path / "bundle"), *map(MlirLowered.from_stablehlo, forms))
    }

    assert files == {lowered.to_flatbuffer()}
    assert (lowered.state_dict, [v.input_spec.name for v in lowered.input_signature]) == ({}, ["x"])
    assert b"/tests/" not in (tmp_path / "bundle" / "module.vhlo").read_bytes()
    assert_close(MlirLowered.from_stablehlo(jax.jit(mlp).lower(x).compiler_ir())(x), np.asarray(mlp(x)))


def test_ops_without_a_spelling_are_refused_by_name_at_their_lines():
    def function(x):
        return lax.reduce_precision(x, 5, 2), jnp.fft.fft(x).real

    with pytest.raises(
        penlight.UnsupportedOpsError, match=r"(?s)stablehlo\.reduce_precision.*test_from_stablehlo.py:\d+ +return"
    ):
        MlirLowered.from_stablehlo(exported(function, noise(4)))


@pytest.mark.parametrize("source", [b"", b"ML\xefR\x01junk", "not mlir", "func.func @other() { return }"])
def test_what_is_no_module_is_refused(source):
    with pytest.raises(penlight.ModelFileError, match=r"no StableHLO module|no function named main"):
        MlirLowered.from_stablehlo(source)


def test_a_file_that_differs_from_the_module_is_refused(monkeypatch):
    from penlight.converter import kernels as k

    monkeypatch.setattr(k.sin, "spell", lambda x: k.Builtin("cos", (x,)))
    with pytest.raises(penlight.ParityError, match="LiteRT vs TensorFlow"):
        MlirLowered.from_stablehlo(exported(jnp.sin, noise(4))).to_flatbuffer()


def test_the_command_line_converts_quantizes_and_verifies_a_file(cli, tmp_path):
    x = noise(4, 8)
    (tmp_path / "model.bin").write_bytes(exported(mlp, x))
    np.savez("data.npz", x=noise(80, 8))

    found = cli.json(
        "convert", "model.bin", "-o", "m.tflite", "--target", "micro", "--quantize", "int8", "--calibration", "data.npz"
    )

    assert found["parity"]["relative_error"] < 1e-5
    assert_close(penlight.load("m.tflite")(x), np.asarray(mlp(x)), tolerance=0.05)
    assert "--dynamic cannot apply" in cli.refusal("convert", "model.bin", "-o", "m.tflite", "--dynamic", "0")
