"""The OpInfos whose operators are in our table, or decompose into it."""

from functools import partial

import torch
from torch.testing import make_tensor
from torch.testing._internal.common_dtype import _dispatch_dtypes
from torch.testing._internal.common_methods_invocations import OpInfo, SampleInput, op_db

from tests.torch_backend.opinfos import variants_of

_PLAIN = """
H T __getitem__ __radd__ __rand__ __rdiv__ __rmatmul__ __rmod__ __rmul__ __ror__ __rpow__ __rsub__ __rxor__
_native_batch_norm_legit _softmax_backward_data _unsafe_masked_index abs acos acosh add addbmm addcdiv
addcmul addmm addmv addr all amax amin aminmax any arange argmax argmin argsort as_strided
as_strided_scatter asin asinh atan atan2 atanh baddbmm bfloat16 bitwise_and bitwise_left_shift bitwise_not
bitwise_or bitwise_right_shift bitwise_xor block_diag bmm bool broadcast_to byte cat ceil chunk clamp
clamp_max clamp_min clone constant_pad_nd copysign cos cosh count_nonzero cross cummax cummin cumprod cumsum
deg2rad diag diag_embed diagonal diagonal_scatter diff dist div dot double einsum empty empty_like
empty_permuted empty_strided eq erf erfc exp exp2 expand expm1 eye fill flatten flip float floor
floor_divide fmax fmin fmod frac frexp full full_like gather gcd ge gt half heaviside hypot index_add
index_copy index_fill index_put index_reduce index_select int isclose isfinite isinf isnan isneginf kron le
lerp linalg.vector_norm linspace log log10 log1p log2 log_softmax logaddexp logaddexp2 logcumsumexp
logical_and logical_not logical_or logical_xor logit logsumexp long lt masked_fill matmul max
max_pool2d_with_indices_backward maximum mean meshgrid min minimum mm movedim mul mv nan_to_num nanmean
nansum native_batch_norm native_layer_norm ne neg new_full new_zeros nextafter ones_like outer permute pow
prod put rad2deg reciprocal remainder repeat reshape roll rot90 round rsqrt rsub scalar_tensor scatter
scatter_add scatter_reduce select select_scatter sgn sigmoid sign signbit sin sinc sinh slice slice_scatter
softmax sort split split_with_sizes sqrt square squeeze stack std std_mean sub sum t take take_along_dim tan
tanh tile topk torch.ops.aten._safe_softmax.default trace transpose tril triu true_divide trunc unbind
unfold unsqueeze var var_mean vdot view where xlogy zeros
"""
_FUNCTIONAL = """
adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
adaptive_max_pool3d avg_pool1d avg_pool2d avg_pool3d batch_norm binary_cross_entropy
binary_cross_entropy_with_logits celu conv1d conv2d conv3d conv_transpose1d conv_transpose2d
conv_transpose3d cosine_similarity cross_entropy elu embedding gelu glu group_norm hardshrink hardsigmoid
hardswish hardtanh huber_loss instance_norm interpolate kl_div l1_loss layer_norm leaky_relu linear
logsigmoid max_pool1d max_pool2d max_pool3d mish mse_loss nll_loss normalize pad pixel_shuffle prelu relu
relu6 rms_norm scaled_dot_product_attention selu silu smooth_l1_loss softplus softshrink softsign threshold
unfold
"""
_NAMES = {*_PLAIN.split(), *(f"nn.functional.{name}" for name in _FUNCTIONAL.split())}

aten, prims = torch.ops.aten, torch.ops.prims
_FLOATS, _INTEGERS = (torch.float32, torch.float64, torch.bfloat16), (torch.int64, torch.uint8)


def _info(name, function, *shapes, dtypes=_FLOATS, **options):
    def sample_inputs(info, device, dtype, requires_grad, **_):
        made = partial(make_tensor, dtype=dtype, device=device, requires_grad=requires_grad, low=-1, high=2)
        yield SampleInput(*map(made, shapes))

    return OpInfo(
        name, op=function, dtypes=_dispatch_dtypes(dtypes), sample_inputs_func=sample_inputs, **options
    )


def _attention(x, weight, bias):
    return aten._native_multi_head_attention(x, x, x, 4, 2, weight, bias, weight[:4], bias[:4])


def _encoder(x, weight, bias):
    square, vector = weight[:4], bias[:4]
    norms, layers = [vector] * 4, [square, vector] * 2
    return aten._transformer_encoder_layer_fwd(
        x, 4, 2, weight, bias, square, vector, True, False, 1e-5, *norms, *layers
    )


def _bits(x):
    names = ("and", "or", "xor", "left_shift", "right_shift")
    functions = [getattr(torch, f"bitwise_{name}") for name in names]
    return x << 2, x >> x, [(function(x, 3), function(3, x)) for function in functions]


def _scatters(x, source):
    index = torch.tensor([[2, 0], [2, 1]])
    return x.scatter(0, index, source, reduce="add"), x.scatter(1, index, 1.5, reduce="multiply")


def _strided(x, source):
    """PyTorch's own samples give offsets into an input's storage, which are left to eager."""
    made = (x * 2).t()
    return made.as_strided((2, 2), (1, 4), 3), made.as_strided_scatter(source, (2, 2), (5, 2), 1)


_inference = partial(_info, supports_autograd=False)
# For the table's entries that PyTorch's samples do not reach.
_OURS = [
    _info("bits and numbers", _bits, (9,), dtypes=_INTEGERS),
    _inference("remainder of a number", lambda x: torch.remainder(3, x), (9,)),
    _inference("view as a type", lambda x: (x * 2).view(torch.int32), (9,), dtypes=[torch.float32]),
    _inference("convert_element_type", lambda x: prims.convert_element_type(x, torch.float16), (9,)),
    _inference(
        "iota",
        lambda x: (
            x + prims.iota(9, start=5, step=-2, dtype=torch.int32, device=x.device, requires_grad=False)
        ),
        (9,),
    ),
    _inference("sigmoid_backward", aten.sigmoid_backward, (9,), (9,)),
    _info("gradient of sgn", lambda x: torch.sgn(x) + aten._efficientzerotensor([9]), (9,)),
    _inference("reducing scatters", _scatters, (3, 3), (2, 3)),
    _inference(
        "index_fill by a tensor", lambda x, it: x.index_fill(0, torch.tensor([2, -3]), it), (3, 2), ()
    ),
    _inference("as_strided of a result", _strided, (3, 4), (2, 2)),
    _inference("_addmm_activation", aten._addmm_activation, (5,), (3, 4), (4, 5)),
    _inference("_native_multi_head_attention", _attention, (2, 3, 4), (12, 4), (12,), dtypes=_FLOATS[:2]),
    _inference("_transformer_encoder_layer_fwd", _encoder, (2, 3, 4), (12, 4), (12,), dtypes=_FLOATS[:2]),
    _inference(
        "_native_batch_norm_legit_no_training",
        lambda x, it: aten._native_batch_norm_legit_no_training(x, it, it, it, it * it, 0.1, 0.5)[0],
        *((2, 3, 4), (3,)),
    ),
]

INFOS = [each for each in op_db if each.name in _NAMES and variants_of(each)] + _OURS
