"""The overloads that may run on fused micro batches. A graph with any other runs one micro batch at a time.

vmap can be silently wrong: it runs `bernoulli.Tensor` and `normal_functional` once, for all micro batches. So an
overload is listed only if a model in tests/differential runs it fused and matches eager PyTorch. A test checks that.
"""

from __future__ import annotations


def _overloads(names: str) -> frozenset[str]:
    return frozenset(f"aten.{name}" if "." in name else f"aten.{name}.default" for name in names.split())


_IN_EVERY_TORCH = _overloads("""
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _log_softmax _log_softmax_backward_data _prelu_kernel
    _prelu_kernel_backward _softmax _softmax_backward_data _to_copy _trilinear _unsafe_view _weight_norm_interface
    _weight_norm_interface_backward abs adaptive_max_pool2d adaptive_max_pool2d_backward add.Scalar add.Tensor addcdiv
    addcmul addmm alias all all.dim amax amin any any.dim arange arange.start arange.start_step argmax asinh atan atan2
    avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward baddbmm bernoulli bernoulli.p binary_cross_entropy
    binary_cross_entropy_backward bitwise_and.Tensor bitwise_not bitwise_or.Tensor bmm cat ceil celu clamp clamp_max
    clamp_min clone col2im constant_pad_nd convolution convolution_backward cos cosh cumprod cumsum detach diagonal
    diagonal_backward div.Scalar div.Tensor dot elu elu_backward embedding embedding_dense_backward empty.memory_format
    empty_like eq.Scalar eq.Tensor erf exp exp2 expand expm1 eye.m fill.Scalar flip floor floor_divide fmod.Scalar full
    full_like gather ge.Scalar ge.Tensor gelu gelu_backward glu glu_backward gt.Scalar gt.Tensor hardshrink
    hardshrink_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward
    huber_loss huber_loss_backward im2col index.Tensor index_add index_put index_select isinf isnan le.Scalar le.Tensor
    leaky_relu leaky_relu_backward lerp.Scalar lerp.Tensor linalg_vector_norm linspace log log10 log1p log2
    log_sigmoid_backward log_sigmoid_forward logaddexp logical_and logical_not logical_or logsumexp lt.Scalar lt.Tensor
    masked_fill.Scalar max max.dim max_pool2d_with_indices max_pool2d_with_indices_backward max_pool3d_with_indices
    max_pool3d_with_indices_backward maximum mean mean.dim median.dim min min.dim minimum mish mm mse_loss
    mse_loss_backward mul.Scalar mul.Tensor mv nan_to_num native_batch_norm native_batch_norm_backward
    native_group_norm native_group_norm_backward native_layer_norm native_layer_norm_backward ne.Scalar ne.Tensor neg
    new_empty new_full new_ones new_zeros nll_loss2d_backward nll_loss2d_forward nll_loss_backward nll_loss_forward
    norm.ScalarOpt_dim ones ones_like permute pixel_shuffle pixel_unshuffle pow.Tensor_Scalar pow.Tensor_Tensor
    prod.dim_int rand rand_like randn randn_like reciprocal reflection_pad2d reflection_pad2d_backward relu
    remainder.Scalar renorm repeat roll rot90 round rsqrt rsub.Scalar scalar_tensor scatter.src scatter.value
    scatter_add select.int select_backward sgn sigmoid sigmoid_backward sign silu sin sinh slice.Tensor slice_backward
    smooth_l1_loss smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward softplus softplus_backward
    softshrink softshrink_backward sort split.Tensor split_with_sizes sqrt squeeze squeeze.dim stack std.correction
    sub.Scalar sub.Tensor sum sum.dim_IntList t tanh tanh_backward threshold threshold_backward topk transpose.int tril
    triu trunc unbind.int unfold unfold_backward unsafe_split.Tensor unsqueeze upsample_bilinear2d
    upsample_bilinear2d_backward upsample_nearest2d upsample_nearest2d_backward var.correction var_mean.correction view
    where.self xlogy.Tensor zeros zeros_like
""")
# On torch 2.0, the test's fused models do not contain these.
ONLY_IN_NEW_TORCH = _overloads("""
    _safe_softmax clamp_min.Tensor copy mish_backward new_empty_strided pow.Scalar replication_pad2d
    replication_pad2d_backward silu_backward slice_scatter
""")
FUSABLE = _IN_EVERY_TORCH | ONLY_IN_NEW_TORCH
