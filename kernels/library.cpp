// The C ABI. The ops beside nanotrain/ops/cpu/library.py check shapes and types: nothing here
// does. Ops return 0, or 1 when memory ran out.

#include <array>

#include "arch/cpu_features.h"
#include "calls.h"
#include "gemm/int8.h"
#include "gemm/matmul.h"
#include "ops/activation.h"
#include "ops/adamw.h"
#include "ops/attention_backward.h"
#include "ops/attention_cached.h"
#include "ops/attention_forward.h"
#include "ops/convolution.h"
#include "ops/cross_entropy.h"
#include "ops/delta_rule_backward.h"
#include "ops/dropout.h"
#include "ops/group_norm.h"
#include "ops/int4.h"
#include "ops/lora.h"
#include "ops/muon.h"
#include "ops/norm.h"
#include "ops/rope.h"
#include "ops/rows.h"

#if defined(_WIN32)
#define NT_EXPORT extern "C" __declspec(dllexport)
#else
#define NT_EXPORT extern "C" __attribute__((visibility("default")))
#endif

using namespace nt;

namespace {

template <class Body>
int guarded(Body body) {
  try {
    body();
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

template <class Body>
int typed(Dtype dtype, Body body) {
  return guarded([&] { with_type(dtype, body); });
}

// Also gives body the kernel that multiplies such activations.
template <class Body>
int with_products(Dtype dtype, Body body) {
  return typed(dtype, [&](auto type) { with_kernel<decltype(type)>([&](auto kernel) { body(type, kernel); }); });
}

}  // namespace

NT_EXPORT uint64_t nt_source_hash() { return NT_SOURCE_HASH; }

NT_EXPORT int nt_cpu_features() { return cpu_features(); }

NT_EXPORT int nt_has_matrix_unit() { return uses_matrix_unit; }

// So that tests can reach the kernels of processors without one.
NT_EXPORT int nt_use_matrix_unit(int wanted) {
  static const bool is_usable = uses_matrix_unit;
  uses_matrix_unit = is_usable && wanted;
  return 0;
}

NT_EXPORT Rehearsal* nt_rehearsal() { return &rehearsal; }

NT_EXPORT void nt_init(decltype(torch_parallel_for) parallel_for, decltype(torch_get_num_threads) get_num_threads) {
  torch_parallel_for = parallel_for;
  torch_get_num_threads = get_num_threads;
}

NT_EXPORT int nt_matmul(Dtype operands, void* a, Dtype a_type, i64 a_row, i64 a_column, void* b, Dtype b_type,
                        i64 b_row, i64 b_column, void* c, Dtype c_type, i64 c_row, const float* bias, i64 accumulate,
                        i64 rows, i64 columns, i64 depth) {
  Matrix left{a, a_type, a_row, a_column}, right{b, b_type, b_row, b_column}, out{c, c_type, c_row, 1};
  return with_products(operands, [&](auto, auto kernel) {
    matmul<decltype(kernel)>(left, right, out, bias, accumulate, rows, columns, depth);
  });
}

// Without norms, the weight is expanded to `operands`, so that a is not rounded to int8.
NT_EXPORT int nt_matmul_int8(Dtype operands, void* a, Dtype a_type, i64 a_row, const uint8_t* w,
                             const float* depth_scales, const float* column_scales, const float* norms, void* c,
                             Dtype c_type, const float* bias, i64 accumulate, i64 is_forward, i64 rows, i64 columns,
                             i64 depth) {
  Int8Operand b{{w, round_up(is_forward ? depth : columns, kInt8Padding)}, !!is_forward, depth_scales, column_scales};
  return typed(c_type, [&](auto out) {
    Output<decltype(out)> output{(decltype(out)*)c, columns, !!accumulate, bias};
    with_type(norms ? a_type : operands, [&](auto in) {
      using A = decltype(in);
      auto in_integers = [&](auto kernel) {
        Int8Matmul<decltype(kernel)>(b, norms, rows, columns, depth).run((const A*)a, a_row, output);
      };
      auto expanded = [&](auto kernel) {
        Matmul<decltype(kernel), Int8Operand>({a, a_type, a_row, 1}, b, rows, columns, depth).run(output);
      };
      if (norms) Isa::with_int8_kernel(in_integers);
      else with_kernel<A>(expanded);
    });
  });
}

NT_EXPORT int nt_expand_int4(Dtype dtype, const int8_t* values, const fp16* ranges, void* out, i64 rows, i64 groups,
                             i64 stride) {
  return typed(dtype, [&](auto type) { expand_int4(values, ranges, (decltype(type)*)out, rows, groups, stride); });
}

// c = a x w' + bias, for few rows.
NT_EXPORT int nt_matmul_int4(Dtype a_type, Dtype c_type, const void* a, const int8_t* values, const fp16* ranges,
                             void* c, const float* bias, i64 rows, i64 columns, i64 depth) {
  return typed(a_type, [&](auto in) {
    with_type(c_type, [&](auto out) {
      using C = decltype(out);
      Output<C> output{(C*)c, columns, false, bias};
      Int4Dots(values, ranges, depth).run((const decltype(in)*)a, output, rows, columns);
    });
  });
}

NT_EXPORT int nt_attention_cached(const float* q, const float* cache, const i64* slots, const i64* boundaries,
                                  float* out, i64 q_stride, i64 tokens, i64 heads, i64 kv_heads, i64 head_size,
                                  double scale, double cap) {
  CachedAttention attention(cache, slots, boundaries, heads, kv_heads, head_size, scale, cap);
  return guarded([&] { attention.run(q, q_stride, out, tokens); });
}

NT_EXPORT int nt_attention_forward(Dtype dtype, const void* q, const void* qkv, void* out, float* log_sums,
                                   const int32_t* ends, const i64* positions, const i64* wanted, i64 tokens,
                                   i64 queries, i64 heads, i64 kv_heads, i64 size, i64 window, double scale,
                                   double cap) {
  attention::Shape shape{ends, positions, wanted, tokens, queries, heads, kv_heads, size, window,
                         float(scale), float(cap)};
  return with_products(dtype, [&](auto type, auto kernel) {
    using T = decltype(type);
    attention::Forward<decltype(kernel), T> pass(shape.plainest(), (const T*)q, (const T*)qkv, (T*)out, log_sums);
    pass.run();
  });
}

NT_EXPORT int nt_attention_backward(Dtype dtype, const void* q, const void* qkv, const void* out, const float* log_sums,
                                    const void* d_out, void* d_q, void* d_qkv, const int32_t* ends,
                                    const i64* positions, const i64* wanted, i64 tokens, i64 queries, i64 heads,
                                    i64 kv_heads, i64 size, i64 window, double scale, double cap) {
  attention::Shape shape{ends, positions, wanted, tokens, queries, heads, kv_heads, size, window,
                         float(scale), float(cap)};
  return with_products(dtype, [&](auto type, auto kernel) {
    using T = decltype(type);
    attention::Backward<decltype(kernel), T> pass(shape.plainest(), (const T*)q, (const T*)qkv, log_sums, (const T*)d_out,
                                                  (T*)d_q, (T*)d_qkv);
    pass.run((const T*)out);
  });
}

// Both branches may be null; second_branch is given only beside branch.
NT_EXPORT int nt_norm_forward(Dtype dtype, const float* stream, const void* branch, const void* second_branch,
                              const float* weight, const float* bias, float* sum, void* out, float* stats, i64 rows,
                              i64 width, double eps, i64 centered) {
  return typed(dtype, [&](auto type) {
    using T = decltype(type);
    auto run = second_branch ? norm_forward<2, T> : branch ? norm_forward<1, T> : norm_forward<0, T>;
    run(stream, (const T*)branch, (const T*)second_branch, weight, bias, sum, (T*)out, stats, rows, width, eps,
        centered);
  });
}

NT_EXPORT int nt_norm_backward(Dtype dtype, const float* sum, const float* weight, const float* stats,
                               const float* d_sum, const void* d_out, float* d_stream, void* d_branch, float* d_affine,
                               i64 rows, i64 width, i64 centered) {
  return typed(dtype, [&](auto type) {
    using T = decltype(type);
    norm_backward(sum, weight, stats, d_sum, (const T*)d_out, d_stream, (T*)d_branch, d_affine, rows, width, centered);
  });
}

// Without d_x this is the forward pass, which writes y; with it, y is y's gradient.
NT_EXPORT int nt_group_norm(Dtype x_type, Dtype y_type, const void* x, const float* weight, const void* gate, void* y,
                            void* d_x, float* d_weight, void* d_gate, i64 rows, i64 width, i64 normed, i64 size,
                            double eps) {
  return typed(x_type, [&](auto in) {
    with_type(y_type, [&](auto out) {
      using X = decltype(in);
      using Y = decltype(out);
      GroupNorm<X, Y> norm{(const X*)x, weight, (const X*)gate, rows, width, normed, size, float(eps)};
      if (d_x) norm.backward((const Y*)y, (X*)d_x, d_weight, (X*)d_gate);
      else norm.forward((Y*)y);
    });
  });
}

// In the same way.
NT_EXPORT int nt_convolve(Dtype dtype, i64 gated, const void* x, const float* taps, const float* bias,
                          const i64* previous, void* y, void* d_x, float* d_taps, float* d_bias, i64 tokens, i64 width,
                          i64 tap_count) {
  return typed(dtype, [&](auto type) {
    using T = decltype(type);
    auto run = [&](auto convolution) {
      if (d_x) convolution.backward((const T*)y, (T*)d_x, d_taps, d_bias);
      else convolution.forward((T*)y);
    };
    if (gated) run(Convolution<true, T>{(const T*)x, taps, bias, previous, tokens, width, tap_count});
    else run(Convolution<false, T>{(const T*)x, taps, bias, previous, tokens, width, tap_count});
  });
}

// Given states, root i starts from row reads[i] of them, and leaves its own in row writes[i].
NT_EXPORT int nt_delta_rule_forward(Dtype dtype, const void* qkv, const float* log_decays, const float* rates,
                                    void* out, float* states, const i64* reads, const i64* writes,
                                    const int32_t* boundaries, const i64* parents, i64 segments, i64 key_heads,
                                    i64 value_heads, i64 key_size, i64 value_size) {
  delta::Shape shape{boundaries, parents, segments, key_heads, value_heads, key_size, value_size};
  return typed(dtype, [&](auto type) {
    using T = decltype(type);
    delta::forward<T>(shape, {(const T*)qkv, log_decays, rates}, (T*)out, {states, reads, writes});
  });
}

NT_EXPORT int nt_delta_rule_backward(Dtype dtype, const void* qkv, const float* log_decays, const float* rates,
                                     const void* d_out, void* d_qkv, float* d_log_decays, float* d_rates,
                                     const int32_t* boundaries, const i64* parents, i64 segments, i64 key_heads,
                                     i64 value_heads, i64 key_size, i64 value_size) {
  delta::Shape shape{boundaries, parents, segments, key_heads, value_heads, key_size, value_size};
  return typed(dtype, [&](auto type) {
    using T = decltype(type);
    delta::backward<T>(shape, {(const T*)qkv, log_decays, rates}, (const T*)d_out, {(T*)d_qkv, d_log_decays, d_rates});
  });
}

NT_EXPORT int nt_rope(Dtype in_type, Dtype out_type, const void* qkv, const float* cos, const float* sin,
                      const i64* roots, void* out, i64 tokens, i64 heads, i64 kv_heads, i64 head_size, i64 pairs,
                      double direction) {
  return typed(in_type, [&](auto in) {
    with_type(out_type, [&](auto to) {
      rope((const decltype(in)*)qkv, cos, sin, roots, (decltype(to)*)out,
           {tokens, heads, kv_heads, head_size, pairs}, direction);
    });
  });
}

NT_EXPORT int nt_activate(Dtype dtype, Activation kind, const void* x, const void* d_out, void* result, i64 rows,
                          i64 width) {
  return typed(dtype, [&](auto type) {
    using T = decltype(type);
    constexpr std::array kinds{activate<kSwiglu, T>, activate<kGelu, T>, activate<kGeluTanh, T>, activate<kGeglu, T>};
    kinds[kind]((const T*)x, (const T*)d_out, (T*)result, rows, width);
  });
}

NT_EXPORT int nt_dropout(Dtype dtype, const void* x, void* out, i64 rows, i64 width, double rate, i64 seed,
                         const i64* token_keys) {
  return typed(dtype, [&](auto type) {
    using T = decltype(type);
    dropout((const T*)x, (T*)out, rows, width, {rate, seed, token_keys}, 1 / (1 - rate));
  });
}

// Without d_a this is the forward pass, which writes hidden and adds to y; with it, y is y's gradient.
NT_EXPORT int nt_lora(Dtype x_type, Dtype y_type, const void* x, const float* a, const float* b, float* hidden,
                      void* y, void* d_x, float* d_a, float* d_b, i64 y_stride, i64 tokens, i64 inputs, i64 outputs,
                      i64 rank, double scale, double rate, i64 seed, const i64* token_keys) {
  Adapter adapter{a, b, inputs, outputs, rank, float(scale / (1 - rate)), {rate, seed, token_keys}};
  return with_products(x_type, [&](auto in, auto kernel) {
    with_type(y_type, [&](auto out) {
      using T = decltype(in);
      using Y = decltype(out);
      Lora<decltype(kernel), T, Y> lora(adapter, (const T*)x, tokens);
      if (d_a) lora.backward(hidden, (const Y*)y, y_stride, (T*)d_x, d_a, d_b);
      else if (rate || tokens > kFewRows) lora.forward(hidden, (Y*)y, y_stride);
      else lora_of_few(adapter, (const T*)x, tokens, hidden, (Y*)y, y_stride);
    });
  });
}

NT_EXPORT int nt_shift_rows(Dtype dtype, const void* weight, const float* mean, bf16* out, i64 rows, i64 width) {
  return guarded([&] {
    with_weight_type(dtype, [&](auto type) { shift_rows((const decltype(type)*)weight, mean, out, rows, width); });
  });
}

NT_EXPORT int nt_odds_against_targets(Dtype dtype, float* logits, const i64* targets, const float* own, double* odds,
                                      i64 rows, i64 columns, i64 first, double cap) {
  return typed(dtype, [&](auto type) {
    auto run = cap ? odds_against_targets<true, decltype(type)> : odds_against_targets<false, decltype(type)>;
    run(logits, targets, own, odds, rows, columns, first, cap);
  });
}

NT_EXPORT int nt_cross_entropy(Dtype dtype, float* logits, const i64* targets, const float* counts, float* losses,
                               i64 rows, i64 vocabulary, double cap, i64 want_gradient) {
  return typed(dtype, [&](auto type) {
    cross_entropy<decltype(type)>(logits, targets, counts, losses, rows, vocabulary, cap, want_gradient);
  });
}

NT_EXPORT int nt_sum_of_squares(const float* x, i64 count, double* result) {
  return guarded([&] { *result = sum_of_squares(x, count); });
}

NT_EXPORT int nt_adamw(float* weight, const float* grad, float* mean, float* square, i64 count, double lr, double beta1,
                       double beta2, double eps, double weight_decay, double grad_scale, i64 number) {
  AdamWStep step{lr, beta1, beta2, eps, weight_decay, grad_scale, number};
  return guarded([&] { adamw(weight, grad, mean, square, count, step); });
}

NT_EXPORT int nt_muon(Dtype dtype, float* weight, const float* grad, float* mean, i64 rows, i64 columns,
                      double grad_scale, double momentum, double rate, double weight_decay) {
  MuonStep step{float(grad_scale), float(momentum), float(rate), float(weight_decay)};
  return with_products(dtype, [&](auto type, auto kernel) {
    Muon<decltype(kernel), decltype(type)>(rows, columns).run(weight, grad, mean, step);
  });
}

NT_EXPORT int nt_sum_rows(Dtype dtype, const void* x, float* out, i64 rows, i64 width, i64 accumulate) {
  return typed(dtype, [&](auto type) { sum_rows((const decltype(type)*)x, out, rows, width, accumulate); });
}

NT_EXPORT int nt_put_rows(float* table, const i64* slots, const float* x, i64 stride, i64 rows, i64 width) {
  return guarded([&] { put_rows(table, slots, x, stride, rows, width); });
}

namespace {

#define NT_OP(name) op<nt_##name>(#name)
const Op kOps[] = {
    NT_OP(matmul), NT_OP(matmul_int8), NT_OP(expand_int4), NT_OP(matmul_int4), NT_OP(attention_cached),
    NT_OP(attention_forward), NT_OP(attention_backward), NT_OP(norm_forward), NT_OP(norm_backward), NT_OP(group_norm),
    NT_OP(convolve), NT_OP(delta_rule_forward), NT_OP(delta_rule_backward), NT_OP(rope), NT_OP(activate),
    NT_OP(dropout), NT_OP(lora), NT_OP(shift_rows), NT_OP(odds_against_targets), NT_OP(cross_entropy),
    NT_OP(sum_of_squares), NT_OP(adamw), NT_OP(muon), NT_OP(sum_rows), NT_OP(put_rows),
};

}  // namespace

// Null past the last op.
NT_EXPORT const char* nt_op_name(i64 index) { return index < i64(std::size(kOps)) ? kOps[index].name : nullptr; }

NT_EXPORT const char* nt_op_signature(i64 index) { return kOps[index].signature; }

NT_EXPORT i64 nt_run(const Call* calls, i64 count) { return run_in_order(kOps, calls, count); }

NT_EXPORT i64 nt_run_apart(const Call* calls, i64 count) { return run_apart(kOps, calls, count); }
