"""The operations that PopTorch 3.4 can lower, and the arguments that it refuses for some of them."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch.nn import functional as F

from .._compiler.losses import LOSS_FUNCTIONS

# ATen operations that have a handler. Their in-place forms work too.
_LOWERED = """
    Int __and__ __or__ __xor__ _cdist_forward _convolution _embedding_bag _log_softmax _prelu_kernel
    _reshape_alias _softmax _unsafe_view _weight_norm _weight_norm_interface abs acos acosh adaptive_avg_pool1d
    adaptive_avg_pool2d adaptive_avg_pool3d add addcdiv addcmul addmm addmv alias all amax amin any arange argmax
    argmin argsort as_strided asin asinh atan atan2 atanh avg_pool1d avg_pool2d avg_pool3d baddbmm batch_norm
    bernoulli bilinear binary_cross_entropy binary_cross_entropy_with_logits bincount bitwise_and bitwise_not
    bitwise_or bitwise_xor bmm broadcast_to bucketize cartesian_prod cat cdist ceil celu chunk clamp clamp_max
    clamp_min clone col2im constant_pad_nd contiguous conv2d convolution convolution_overrideable copy_ cos cosh
    cosine_embedding_loss cosine_similarity count_nonzero cross cross_entropy_loss ctc_loss cumprod cumsum detach
    div dot dropout einsum elu embedding embedding_bag empty empty_strided eq erf erfc exp expand expand_as expm1
    exponential_ feature_dropout fill_ flatten flip floor floor_divide fmod frac frobenius_norm full full_like
    gather ge gelu glu group_norm gru gt hardshrink hardsigmoid hardswish hardtanh hinge_embedding_loss im2col
    index index_fill index_put index_reduce index_select instance_norm is_complex isnan kl_div l1_loss layer_norm
    le leaky_relu linalg_cross linalg_matrix_norm linalg_vector_norm linear log log10 log1p log2 log_sigmoid
    log_sigmoid_forward log_softmax logical_and logical_not logical_or logsumexp lstm lt margin_ranking_loss
    masked_fill matmul max max_pool1d max_pool1d_with_indices max_pool2d max_pool2d_with_indices max_pool3d
    max_pool3d_with_indices maximum mean median meshgrid min minimum mish mkldnn_convolution mm mse_loss mul
    multilabel_soft_margin_loss mv nansum narrow native_batch_norm native_group_norm native_layer_norm ne neg
    new_full new_ones new_zeros nll_loss2d nll_loss2d_forward nll_loss_forward nll_loss_nd norm normal normal_
    numpy_T one_hot ones ones_like pairwise_distance permute pixel_shuffle poisson_nll_loss pow prelu prod rand
    randint randn random_ randperm reciprocal reflection_pad1d reflection_pad2d relu remainder repeat
    replication_pad1d replication_pad2d replication_pad3d reshape rnn_relu rnn_tanh roll round rrelu
    rrelu_with_noise rsqrt rsub scatter scatter_add scatter_reduce select selu sigmoid sign silu sin sinh size
    slice smooth_l1_loss soft_margin_loss softmax softplus softshrink sort split split_with_sizes sqrt square
    squeeze stack std std_mean sub sum t take_along_dim tan tanh tensordot threshold to topk transpose transpose_
    triplet_margin_loss triu true_divide trunc type_as unbind unfold uniform_ unsafe_chunk unsqueeze
    upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d var var_mean
    view where zero_ zeros zeros_like
"""
# Torch 2.0 computes these from the ones above on any device that has no kernel for them.
_DECOMPOSED = """
    __iand__ __ior__ __ixor__ _to_copy _trilinear addr as_strided_scatter block_diag deg2rad diag_embed diagonal
    diagonal_copy diagonal_scatter dist empty_like fill isclose isfinite isinf lift_fresh lift_fresh_copy
    new_empty new_empty_strided pixel_unshuffle rad2deg rand_like randint_like randn_like rot90 scalar_tensor
    slice_scatter unfold_copy unsafe_split view_copy
"""
# A trace shows these where PopTorch sees one of the first list: on the CPU, or in a newer torch's layers.
_CPU_NAMES = """
    _adaptive_avg_pool2d _adaptive_avg_pool3d _embedding_bag_forward_only _native_batch_norm_legit
    _native_batch_norm_legit_no_training native_dropout vdot
"""
_SUPPORTED = frozenset(f"{_LOWERED} {_DECOMPOSED} {_CPU_NAMES}".split())

RECURRENT = (torch.gru, torch.lstm, torch.rnn_relu, torch.rnn_tanh)
# PopTorch runs each of these, whichever operations this version of torch or our tracer turns it into.
SUPPORTED_WHOLE = {
    *LOSS_FUNCTIONS,
    *RECURRENT,
    F.multi_head_attention_forward,
    F.one_hot,
    F.scaled_dot_product_attention,
}
_ADAPTIVE_POOLS = {F.adaptive_avg_pool1d: 1, F.adaptive_avg_pool2d: 2, F.adaptive_avg_pool3d: 3}


def is_supported(operation: Any) -> bool:
    """Operations outside ATen are custom ops, or stand for PopTorch's own functions."""
    namespace, _, name = operation._schema.name.partition("::")
    return namespace != "aten" or name in _SUPPORTED or (name.endswith("_") and name[:-1] in _SUPPORTED)


def refused_use(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any) -> str | None:
    """Describe the call, if PopTorch has the function but refuses these arguments."""
    if func in RECURRENT and len(args) == 9:
        has_biases, layers, dropout, _, bidirectional = args[3:8]
        refused = {
            "several layers": layers > 1,
            "dropout": dropout > 0,
            "two directions": bidirectional,
            "no biases": not has_biases and func is not torch.gru,
        }
        found = [name for name, applies in refused.items() if applies]
        return f"{func.__name__} with {' and '.join(found)}" if found else None
    if func in _ADAPTIVE_POOLS:
        given = args[0] if args else kwargs["input"]
        before, after = (tuple(each.shape[-_ADAPTIVE_POOLS[func] :]) for each in (given, result))
        if any(size % parts for size, parts in zip(before, after)):
            return f"{func.__name__} from {before} to {after}, which does not divide it"
    if func in (F.embedding, F.embedding_bag):
        names = ("sparse", "scale_grad_by_freq")
        found = [name for name in names if kwargs.get(name)]
        found += ["padding_idx"] if func is F.embedding_bag and kwargs.get("padding_idx") is not None else []
        return f"{func.__name__} with {' and '.join(found)}" if found else None
    if func is F.interpolate and kwargs.get("mode") == "bicubic" and kwargs.get("align_corners"):
        return "bicubic interpolation with align_corners"
    return None
