#include "data/synth/vocabulary.h"

namespace kw {

namespace {

using enum OperandRange;

// clang-format off
constexpr Phrase kPhrases[] = {
    // Arithmetic
    {"torch.abs(x)"}, {"torch.neg(x)"}, {"torch.square(x)"},
    {"torch.sin(x)"}, {"torch.cos(x)"}, {"torch.atan(x)"},
    {"torch.asinh(x)"}, {"torch.tanh(x)"}, {"torch.sigmoid(x)"}, {"torch.erf(x)"}, {"torch.erfc(x)"}, {"torch.sinc(x)"},
    {"torch.deg2rad(x)"}, {"torch.nan_to_num(x)"}, {"torch.special.ndtr(x)"}, {"torch.special.expit(x)"},
    {"torch.exp(x)", "2345", moderate}, {"torch.exp2(x)", "2345", moderate}, {"torch.expm1(x)", "2345", moderate},
    {"torch.sinh(x)", "2345", moderate}, {"torch.cosh(x)", "2345", moderate}, {"torch.log(x)", "2345", positive},
    {"torch.log2(x)", "2345", positive}, {"torch.log10(x)", "2345", positive}, {"torch.log1p(x)", "2345", positive},
    {"torch.sqrt(x)", "2345", positive}, {"torch.rsqrt(x)", "2345", positive},
    {"torch.reciprocal(x)", "2345", positive}, {"torch.lgamma(x)", "2345", positive},
    {"torch.special.entr(x)", "2345", positive}, {"torch.asin(x)", "2345", within_one},
    {"torch.acos(x)", "2345", within_one}, {"torch.atanh(x)", "2345", within_one}, {"torch.tan(x)", "2345", within_one},
    {"torch.erfinv(x)", "2345", within_one}, {"torch.logit(x)", "2345", probability},
    {"torch.acosh(x)", "2345", above_one}, {"torch.pow(x, {k})"}, {"torch.clamp(x, -{a}, {a})"},
    {"torch.clamp_min(x, -{a})"}, {"torch.clamp_max(x, {a})"},
    {"torch.add(x, {other}, alpha={a})"}, {"torch.sub(x, {other})"}, {"torch.mul(x, {other})"},
    {"torch.div(x, {positive})"}, {"torch.rsub(x, {a})"}, {"torch.maximum(x, {other})"}, {"torch.minimum(x, {other})"},
    {"torch.fmax(x, {other})"}, {"torch.fmin(x, {other})"}, {"torch.atan2(x, {positive})"}, {"torch.hypot(x, {other})"},
    {"torch.copysign(x, {other})"}, {"torch.logaddexp(x, {other})"}, {"torch.logaddexp2(x, {other})"},
    {"torch.xlogy(x, {positive})"}, {"torch.lerp(x, {y}, {fraction})"}, {"torch.addcmul(x, {y}, {vector}, value={a})"},
    {"torch.addcdiv(x, {y}, {positive}, value={a})"}, {"torch.where({mask}, x, {other})"},
    {"torch.masked_fill(x, {mask}, {a})"},
    // Activations
    {"F.relu(x)"}, {"F.relu6(x)"}, {"F.selu(x)"}, {"F.gelu(x)"}, {"F.silu(x)"}, {"F.mish(x)"}, {"F.softplus(x)"},
    {"F.softsign(x)"}, {"F.tanhshrink(x)"}, {"F.logsigmoid(x)"}, {"F.hardsigmoid(x)"}, {"F.hardswish(x)"},
    {"F.hardtanh(x)"}, {"F.elu(x, {a})"}, {"F.celu(x, {a})"}, {"F.leaky_relu(x, {fraction})"},
    {"F.softshrink(x, {fraction})"},
    {"F.glu(x, {dim})"}, {"nn.ReLU()"}, {"nn.PReLU({c})"}, {"nn.LeakyReLU({fraction})"},
    {"nn.GELU(approximate=\"tanh\")"}, {"nn.SiLU()"}, {"nn.ELU({a})"}, {"nn.Softplus(beta={k})"},
    {"nn.Hardtanh(-{a}, {a})"}, {"nn.Sigmoid()"}, {"nn.Tanh()"}, {"nn.Mish()"},
    // Steps
    {"torch.sign(x)", "2345", unrounded}, {"torch.floor(x)", "2345", unrounded}, {"torch.ceil(x)", "2345", unrounded},
    {"torch.round(x)", "2345", unrounded}, {"torch.trunc(x)", "2345", unrounded}, {"torch.frac(x)", "2345", unrounded},
    {"torch.fmod(x, {a})", "2345", unrounded}, {"torch.remainder(x, {a})", "2345", unrounded},
    {"F.hardshrink(x, {fraction})", "2345", unrounded}, {"F.threshold(x, {fraction}, -{a})", "2345", unrounded},
    // Layout
    {"torch.flip(x, [{dim}])"}, {"torch.roll(x, {k}, {dim})"}, {"torch.cat([x, {y}], {dim})"},
    {"torch.narrow(x, {dim}, 1, {half})"}, {"torch.repeat_interleave(x, 2, {dim})"}, {"torch.tile(x, (2,))"},
    {"torch.diff(x, dim={dim})"}, {"F.pad(x, (1, {k}), value={a})"}, {"torch.stack([x, {y}], {dim})", "234"},
    {"torch.unsqueeze(x, {dim})", "234"}, {"torch.transpose(x, 1, -1)", "345"}, {"torch.movedim(x, 1, -1)", "345"},
    {"torch.flatten(x, -2)", "345"}, {"torch.select(x, {dim}, 1)", "345"}, {"torch.tril(x)", "345"},
    {"torch.triu(x, 1)", "345"}, {"torch.rot90(x, 1, (-2, -1))", "345"}, {"torch.diagonal(x, 0, -2, -1)", "345"},
    {"nn.ReflectionPad1d(2)", "3"}, {"nn.ReplicationPad1d((2, 1))", "3"}, {"nn.CircularPad1d(1)", "3"},
    {"nn.ReflectionPad2d(1)", "4"}, {"nn.ReplicationPad2d(1)", "4"}, {"nn.ZeroPad2d((1, 0, 2, 1))", "4"},
    {"nn.PixelShuffle(2)", "4"}, {"nn.PixelUnshuffle(2)", "4"}, {"nn.ChannelShuffle({groups})", "4"},
    {"nn.Unfold(2)", "4"}, {"nn.ConstantPad3d(1, {a})", "5"}, {"nn.ReplicationPad3d(1)", "5"},
    // Reductions and scans
    {"torch.sum(x, {dim}, keepdim={keep})"}, {"torch.mean(x, {dim}, keepdim={keep})"},
    {"torch.amax(x, {dim}, keepdim={keep})"}, {"torch.amin(x, {dim}, keepdim={keep})"},
    {"torch.var(x, {dim}, keepdim={keep})"}, {"torch.std(x, {dim}, keepdim={keep})"},
    {"torch.logsumexp(x, {dim}, keepdim={keep})"}, {"torch.nansum(x, {dim}, keepdim={keep})"},
    {"torch.max(x, {dim}, keepdim={keep}).values"}, {"torch.min(x, {dim}, keepdim={keep}).values"},
    {"torch.norm(x, 1, {dim}, keepdim={keep})"}, {"torch.linalg.vector_norm(x, 2, {dim}, keepdim={keep})"},
    {"torch.linalg.vecdot(x, {y}, dim={dim})"}, {"torch.trapezoid(x, dim={dim})"}, {"torch.cumsum(x, {dim})"},
    {"torch.logcumsumexp(x, {dim})"}, {"torch.cummax(x, {dim}).values"}, {"torch.softmax(x, {dim})"},
    {"F.log_softmax(x, {dim})"}, {"F.softmin(x, {dim})"}, {"nn.Softmax({dim})"}, {"nn.LogSoftmax({dim})"},
    {"F.normalize(x, dim={dim})"}, {"F.cosine_similarity(x, {y}, {dim})"}, {"F.pairwise_distance(x, {y})"},
    {"torch.prod(x, {dim}, keepdim={keep})", "2345", moderate}, {"torch.cumprod(x, {dim})", "2345", moderate},
    // Orderings and indexing
    {"torch.sort(x, {dim}).values"}, {"torch.topk(x, 2, {dim}).values"}, {"torch.median(x, {dim}).values"},
    {"torch.kthvalue(x, 2, {dim}).values"}, {"torch.gather(x, -1, {positions})"},
    {"torch.take_along_dim(x, {positions}, -1)"}, {"torch.index_select(x, {dim}, {picks})"},
    {"torch.scatter_add(x, -1, {positions}, {y})"},
    // Pools and resampling
    {"nn.MaxPool1d(2)", "3"}, {"nn.AvgPool1d(2)", "3"}, {"F.max_pool1d(x, 3, 2, 1)", "3"},
    {"F.avg_pool1d(x, 3, 1, 1)", "3"}, {"nn.AdaptiveAvgPool1d({k})", "3"}, {"nn.AdaptiveMaxPool1d(2)", "3"},
    {"nn.MaxPool2d(2)", "4"}, {"nn.AvgPool2d(2)", "4"}, {"F.max_pool2d(x, 3, 2, 1)", "4"},
    {"F.avg_pool2d(x, 3, 1, 1)", "4"}, {"nn.AdaptiveAvgPool2d({k})", "4"}, {"nn.AdaptiveMaxPool2d(2)", "4"},
    {"nn.MaxPool3d(2)", "5"}, {"nn.AvgPool3d(2)", "5"}, {"F.max_pool3d(x, 3, 2, 1)", "5"},
    {"F.avg_pool3d(x, 3, 1, 1)", "5"}, {"nn.AdaptiveAvgPool3d({k})", "5"}, {"nn.AdaptiveMaxPool3d(2)", "5"},
    {"nn.LPPool1d(2, 2)", "3"}, {"F.lp_pool2d(x, 2, 2)", "4"}, {"nn.Upsample(scale_factor=2, mode=\"bilinear\")", "4"},
    {"F.interpolate(x, scale_factor=2)", "345"},
    // Norms
    {"nn.LayerNorm({d})"}, {"F.layer_norm(x, ({d},))"}, {"nn.RMSNorm({d}, eps=1e-5)"},
    {"F.rms_norm(x, ({d},), {vector}, 1e-5)"}, {"nn.GroupNorm({groups}, {c})", "345"},
    {"F.group_norm(x, {groups})", "345"}, {"F.instance_norm(x)", "345"}, {"nn.LocalResponseNorm(3)", "345"},
    {"nn.BatchNorm1d({c})", "3"}, {"nn.InstanceNorm1d({c}, affine=True)", "3"}, {"nn.BatchNorm2d({c})", "4"},
    {"nn.InstanceNorm2d({c}, affine=True)", "4"}, {"nn.BatchNorm3d({c})", "5"},
    {"nn.InstanceNorm3d({c}, affine=True)", "5"},
    // Contractions
    {"nn.Linear({f}, {out_features})"}, {"F.linear(x, {square}, {vector})"}, {"torch.matmul(x, {matrix})"},
    {"torch.einsum(\"...i,ij->...j\", x, {matrix})"}, {"torch.tensordot(x, {matrix}, 1)"}, {"torch.inner(x, {square})"},
    {"torch.mm(x, {matrix})", "2"}, {"torch.addmm({vector}, x, {square})", "2"},
    {"nn.Bilinear({f}, {f}, {num_heads})|(x, {y})", "2"}, {"torch.bmm(x, {matrices})", "3"},
    {"torch.baddbmm({y}, x, {matrices})", "3"}, {"F.scaled_dot_product_attention(x, {y}, {y}, is_causal={keep})", "34"},
    {"nn.Conv1d({c}, {out_channels}, {k}, stride={stride}, padding=1)", "3"},
    {"nn.ConvTranspose1d({c}, {out_channels}, {k}, stride={stride}, padding=1)", "3"},
    {"F.conv1d(x, {filters}, padding=1, groups={c})", "3"},
    {"nn.Conv2d({c}, {out_channels}, {k}, stride={stride}, padding=1)", "4"},
    {"nn.ConvTranspose2d({c}, {out_channels}, {k}, stride={stride}, padding=1)", "4"},
    {"F.conv2d(x, {filters}, padding=1, groups={c})", "4"},
    {"nn.Conv3d({c}, {out_channels}, {k}, stride={stride}, padding=1)", "5"},
    {"nn.ConvTranspose3d({c}, {out_channels}, {k}, stride={stride}, padding=1)", "5"},
    {"F.conv3d(x, {filters}, padding=1, groups={c})", "5"},
    // Losses
    {"F.mse_loss(x, {y}, reduction={reduction})"}, {"F.l1_loss(x, {y}, reduction={reduction})"},
    {"F.smooth_l1_loss(x, {y}, reduction={reduction})"}, {"F.huber_loss(x, {y}, reduction={reduction})"},
    {"F.binary_cross_entropy_with_logits(x, {probabilities}, reduction={reduction})"},
    {"F.cross_entropy(x, {labels}, reduction={reduction})"}, {"F.nll_loss(x, {labels}, reduction={reduction})"},
    {"F.kl_div(x, {probabilities}, reduction=\"batchmean\")"},
    {"F.triplet_margin_loss(x, {y}, {y}, reduction={reduction})"}, {"nn.MSELoss(reduction={reduction})|(x, {y})"},
    {"nn.CrossEntropyLoss(reduction={reduction})|(x, {labels})"},
    {"F.poisson_nll_loss(x, {positive}, reduction={reduction})", "2345", moderate},
    {"F.binary_cross_entropy(x, {probabilities}, reduction={reduction})", "2345", probability},
};
// clang-format on

}  // namespace

std::span<const Phrase> vocabulary() { return kPhrases; }

}  // namespace kw
