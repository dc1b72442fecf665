#include "data/synth/patterns.h"

namespace kw {

namespace {

// clang-format off
constexpr Pattern kPatterns[] = {
    // Attention
    {"self_attention", "3",
     "q, k, v = self.qkv(x).unflatten(-1, (3, {num_heads}, -1)).permute(2, 0, 3, 1, 4)\n"
     "x = F.scaled_dot_product_attention(q, k, v, is_causal={keep}).transpose(1, 2).flatten(2)",
     "self.qkv = nn.Linear({f}, 3 * {f}, bias={keep})"},
    {"padded_attention", "3",
     "scores = torch.matmul(self.query(x), x.transpose(1, 2)) / {f} ** 0.5\n"
     "padding = torch.arange({t}, device=x.device) >= lengths[:, None, None]\n"
     "x = torch.matmul(torch.softmax(scores.masked_fill(padding, float(\"-inf\")), -1), x)",
     "self.query = nn.Linear({f}, {f})",
     "lengths = torch.randint(1, {t} + 1, (batch_size,))"},
    {"grouped_query_attention", "3",
     "q = x.unflatten(-1, ({num_heads}, -1)).transpose(1, 2)\n"
     "k, v = self.kv(x).unflatten(-1, (2, {num_heads} // 2, -1)).permute(2, 0, 3, 1, 4)\n"
     "k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)\n"
     "x = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)",
     "self.kv = nn.Linear({f}, {f}, bias=False)"},
    {"window_attention", "3",
     "heads = x.unflatten(-1, ({num_heads}, -1)).transpose(1, 2)\n"
     "position = torch.arange({t}, device=x.device)\n"
     "behind = position[:, None] - position\n"
     "visible = (behind >= 0) & (behind < {window})\n"
     "x = F.scaled_dot_product_attention(window_query, heads, heads, attn_mask=visible).transpose(1, 2).flatten(2)",
     "",
     "window_query = torch.randn(batch_size, {num_heads}, {t}, {f} // {num_heads})"},
    {"capped_attention", "3",
     "scores = torch.matmul(x, memory.transpose(1, 2)) / {f} ** 0.5\n"
     "x = torch.matmul(torch.softmax(30 * torch.tanh(scores / 30), -1), memory)",
     "",
     "memory = torch.randn(batch_size, {memory_len}, {f})"},
    {"linear_attention", "3",
     "heads = x.unflatten(-1, ({num_heads}, -1))\n"
     "q, k = F.elu(heads) + 1, F.elu(self.key(x).view_as(heads)) + 1\n"
     "summary = torch.einsum(\"bthd,bthe->bhde\", k, heads) / {t}\n"
     "total = torch.einsum(\"bthd,bhd->bth\", q, k.mean(1))\n"
     "x = (torch.einsum(\"bthd,bhde->bthe\", q, summary) / total[..., None]).flatten(2)",
     "self.key = nn.Linear({f}, {f})"},
    {"cached_attention", "3",
     "cache[:, -{t} :] = x\n"
     "heads = cache.unflatten(-1, ({num_heads}, -1)).transpose(1, 2)\n"
     "q = self.cache_query(x).unflatten(-1, ({num_heads}, -1)).transpose(1, 2)\n"
     "x = F.scaled_dot_product_attention(q, heads, heads).transpose(1, 2).flatten(2)",
     "self.cache_query = nn.Linear({f}, {f}, bias=False)",
     "cache = torch.randn(batch_size, {memory_len} + {t}, {f})"},
    {"rotary", "3",
     "first, second = x.unflatten(-1, ({num_heads}, -1)).chunk(2, -1)\n"
     "cos, sin = torch.cos(angles), torch.sin(angles)\n"
     "x = torch.cat([first * cos - second * sin, second * cos + first * sin], -1).flatten(2)",
     "",
     "angles = torch.randn({t}, 1, {f} // {num_heads} // 2)"},
    // Gated units and projections
    {"swiglu", "23",
     "x = self.down(F.silu(self.gate(x)) * self.up(x))",
     "self.gate = nn.Linear({f}, {ffn_size}, bias=False)\n"
     "self.up = nn.Linear({f}, {ffn_size}, bias=False)\n"
     "self.down = nn.Linear({ffn_size}, {f}, bias=False)"},
    {"geglu", "23",
     "value, gate = self.widen(x).chunk(2, -1)\n"
     "x = value * F.gelu(gate, approximate=\"tanh\")",
     "self.widen = nn.Linear({f}, 2 * {f})"},
    {"mlp", "23",
     "x = x + self.fc2(F.gelu(self.fc1(self.mlp_norm(x))))",
     "self.mlp_norm = nn.LayerNorm({f})\n"
     "self.fc1 = nn.Linear({f}, {ffn_size})\n"
     "self.fc2 = nn.Linear({ffn_size}, {f})"},
    {"lora", "23",
     "x = self.base(x) + {a} * self.lora_b(self.lora_a(x))",
     "self.base = nn.Linear({f}, {f})\n"
     "self.lora_a = nn.Linear({f}, {lora_rank}, bias=False)\n"
     "self.lora_b = nn.Linear({lora_rank}, {f}, bias=False)"},
    {"router", "23",
     "weights = torch.topk(torch.softmax(self.router(x), -1), 2).values\n"
     "x = x * (weights[..., :1] / weights.sum(-1, keepdim=True))",
     "self.router = nn.Linear({f}, {num_experts}, bias=False)"},
    {"gru_gate", "23",
     "keep, candidate = self.gates(x).chunk(2, -1)\n"
     "state.copy_(torch.lerp(torch.tanh(candidate), state, torch.sigmoid(keep)))\n"
     "x = x + state",
     "self.gates = nn.Linear({f}, 2 * {f})",
     "state = torch.randn({all})"},
    {"causal_conv", "3",
     "x = x * F.silu(self.short_conv(x.transpose(1, 2))[..., : {t}].transpose(1, 2))",
     "self.short_conv = nn.Conv1d({f}, {f}, 4, padding=3, groups={f})"},
    {"embedding", "3",
     "x = x + self.embedding(tokens)",
     "self.embedding = nn.Embedding({vocab_size}, {f})",
     "tokens = torch.randint({vocab_size}, (batch_size, {t}))"},
    {"masked_mean", "3",
     "weights = attended.unsqueeze(-1).to(x.dtype)\n"
     "x = (x * weights).sum(1) / weights.sum(1).clamp_min(1)",
     "",
     "attended = torch.rand(batch_size, {t}) > 0.25"},
    // Norms
    {"add_rms_norm", "23",
     "x = x + stream\n"
     "x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain",
     "self.gain = nn.Parameter(torch.rand({f}) + 0.5)",
     "stream = torch.randn({all})"},
    {"adaptive_layer_norm", "3",
     "shift, stretch = self.modulation(F.silu(condition))[:, None].chunk(2, -1)\n"
     "x = F.layer_norm(x, ({f},)) * (1 + stretch) + shift",
     "self.modulation = nn.Linear({f}, 2 * {f})",
     "condition = torch.randn(batch_size, {f})"},
    {"running_scale", "23",
     "power = x.square().flatten(0, -2).mean(0)\n"
     "self.running_power.lerp_(power.detach(), {fraction})\n"
     "x = x * torch.rsqrt(power + 0.1)",
     "self.register_buffer(\"running_power\", torch.ones({f}))"},
    {"response_norm", "4",
     "energy = torch.linalg.vector_norm(x, 2, (2, 3), keepdim=True)\n"
     "x = x + self.response_gain * x * energy / (energy.mean(1, keepdim=True) + 1e-6)",
     "self.response_gain = nn.Parameter(torch.randn({c}, 1, 1))"},
    // Convolution blocks
    {"conv_bn_relu", "4",
     "x = F.relu(self.bn(self.conv(x)))",
     "self.conv = nn.Conv2d({c}, {out_channels}, 3, stride={stride}, padding=1, bias=False)\n"
     "self.bn = nn.BatchNorm2d({out_channels})"},
    {"bottleneck", "4",
     "x = F.relu(x + self.restore(F.relu(self.middle(F.relu(self.reduce(x))))))",
     "self.reduce = nn.Conv2d({c}, {c} // 2, 1)\n"
     "self.middle = nn.Conv2d({c} // 2, {c} // 2, 3, padding=1)\n"
     "self.restore = nn.Conv2d({c} // 2, {c}, 1)"},
    {"separable_conv", "4",
     "x = self.pointwise(F.hardswish(self.depthwise(x)))",
     "self.depthwise = nn.Conv2d({c}, {c}, 3, padding=1, groups={c})\n"
     "self.pointwise = nn.Conv2d({c}, {out_channels}, 1)"},
    {"squeeze_excite", "4",
     "x = x * torch.sigmoid(self.excite(F.relu(self.squeeze(x.mean((2, 3))))))[..., None, None]",
     "self.squeeze = nn.Linear({c}, {c} // 2)\n"
     "self.excite = nn.Linear({c} // 2, {c})"},
    {"unet_block", "4",
     "x = x + self.unet_conv(F.silu(self.unet_norm(x) + time[..., None, None]))",
     "self.unet_norm = nn.GroupNorm(4, {c})\n"
     "self.unet_conv = nn.Conv2d({c}, {c}, 3, padding=1)",
     "time = torch.randn(batch_size, {c})"},
    {"convnext", "4",
     "pixels = self.pixel_norm(self.wide_conv(x).permute(0, 2, 3, 1))\n"
     "x = x + F.gelu(self.mix(pixels)).permute(0, 3, 1, 2)",
     "self.wide_conv = nn.Conv2d({c}, {c}, 7, padding=3, groups={c})\n"
     "self.pixel_norm = nn.LayerNorm({c})\n"
     "self.mix = nn.Linear({c}, {c})"},
    {"inception", "4",
     "x = torch.cat([F.relu(self.near(x)), F.max_pool2d(self.far(x), 3, 1, 1)], 1)",
     "self.near = nn.Conv2d({c}, {c} // 2, 1)\n"
     "self.far = nn.Conv2d({c}, {c} // 2, 3, padding=2, dilation=2)"},
    {"spatial_attention", "4",
     "x = x * torch.sigmoid(self.spatial(torch.stack([x.mean(1), x.amax(1)], 1)))",
     "self.spatial = nn.Conv2d(2, 1, 7, padding=3)"},
    {"wavenet", "3",
     "signal, gate = self.dilated(x).chunk(2, 1)\n"
     "x = x + torch.tanh(signal) * torch.sigmoid(gate)",
     "self.dilated = nn.Conv1d({c}, 2 * {c}, 3, padding=2, dilation=2)"},
    // Losses
    {"token_loss", "23",
     "x = F.cross_entropy(self.head(x).flatten(0, -2), next_tokens.flatten(), reduction=\"none\", label_smoothing=0.1)",
     "self.head = nn.Linear({f}, {vocab_size}, bias=False)",
     "next_tokens = torch.randint({vocab_size}, ({leading},))"},
    {"distillation_loss", "23",
     "student = F.log_softmax(x / {k}, -1)\n"
     "x = F.kl_div(student, F.log_softmax(teacher, -1), reduction=\"none\", log_target=True).sum(-1)",
     "",
     "teacher = torch.randn({all})"},
    {"contrastive_loss", "2",
     "logits = torch.matmul(F.normalize(x), F.normalize(partner).T) / 0.07\n"
     "x = torch.logsumexp(logits, -1) - torch.diagonal(logits)",
     "",
     "partner = torch.randn(batch_size, {f})"},
    {"focal_loss", "234",
     "entropy = F.binary_cross_entropy_with_logits(x, truth, reduction=\"none\")\n"
     "x = (entropy * (torch.sigmoid(x) - truth).square()).flatten(1).mean(1)",
     "",
     "truth = torch.rand({all})"},
    {"dice_loss", "45",
     "predicted = torch.softmax(x, 1)\n"
     "x = 1 - (2 * (predicted * segments).sum(-1) + 1) / (predicted.sum(-1) + segments.sum(-1) + 1)",
     "",
     "segments = torch.rand({all})"},
};
// clang-format on

}  // namespace

std::span<const Pattern> patterns() { return kPatterns; }

}  // namespace kw
