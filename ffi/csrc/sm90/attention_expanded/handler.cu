// The XLA FFI handlers of latent attention's expanded form. README.md gives the formats of the
// calls.

#include "sm90/grouped_backward/block.cuh"
#include "sm90/grouped_common/operands.cuh"
#include "sm90/grouped_forward/block.cuh"

namespace jax_dsa::sm90::attention::grouped {
namespace {

constexpr int kTail = 64;
using Narrow = Widths<192, 128, kTail>;
using Wide = Widths<256, 256, kTail>;

// Each head is a group. Its keys and its values are one array.
struct Expanded : Operands {
  ffi::AnyBuffer q_tails, key_tails;

  int64_t body() const { return channels() - kTail; }
  int64_t value_channels() const {
    return channels() == Narrow::kKey ? Narrow::kValue : Wide::kValue;
  }

  bool holds(ffi::AnyBuffer x, size_t count) const {
    return x.element_type() == q.element_type() && x.element_count() == count;
  }

  ffi::Error read(Problem& problem) const {
    const ffi::DataType type = q.element_type();
    const auto shape = q.dimensions(), table = keys.dimensions();
    if ((type != ffi::BF16 && type != ffi::F16) || shape.size() != 5 || table.size() != 4 ||
        !q.element_count() || shape[2] > kMostGroups || shape[3] != 1 ||
        (channels() != Narrow::kKey && channels() != Wide::kKey) || !(scale > 0) ||
        keys.element_type() != type || table[2] != shape[2] ||
        table[3] != body() + value_channels() || !holds(q_tails, heads() * kTail) ||
        !holds(key_tails, table[0] * table[1] * kTail)) {
      return ffi::Error::InvalidArgument(
          "expanded_mla takes bfloat16 or float16 q[B, T, H, 1, D], a table[B, N, H, E], "
          "the tails [B, T, H, 64] and [B, N, 64], and a positive scale, with D and E of 192 and "
          "256, or of 256 and 448");
    }
    if (ffi::Error error = read_selection(problem); error.failure()) return error;
    problem.values += 2 * body();
    problem.q_tails = bytes(q_tails), problem.key_tails = bytes(key_tails);
    return ffi::Error::Success();
  }

  template <template <typename, typename> typename Block, typename Problem>
  cudaError_t launch_as(const Problem& problem, size_t channel_bytes, cudaStream_t stream) const {
    return channels() == Narrow::kKey ? launch_with<Block, Narrow>(problem, channel_bytes, stream)
                                      : launch_with<Block, Wide>(problem, channel_bytes, stream);
  }
};

using Indices = ffi::BufferR3<ffi::S32>;

ffi::Error forward_handler(cudaStream_t stream, ffi::AnyBuffer q, ffi::AnyBuffer table,
                           ffi::AnyBuffer q_tails, ffi::AnyBuffer key_tails, Indices indices,
                           Integers starts, Integers ends, ffi::Result<ffi::AnyBuffer> out,
                           ffi::Result<Floats> lse, ffi::Result<Scratch> scratch, float scale) {
  const Expanded operands = {
      {q, table, table, indices, starts, ends, {}, *scratch, scale}, q_tails, key_tails};
  ForwardProblem problem = {};
  if (ffi::Error error = operands.read(problem); error.failure()) return error;
  if (!operands.holds(*out, operands.heads() * operands.value_channels()) ||
      lse->element_count() != operands.heads()) {
    return ffi::Error::InvalidArgument("expanded_mla gives out[B, T, H, V] and lse[B, T, H]");
  }
  problem.out = bytes(*out);
  problem.lse = lse->typed_data();
  return launch_error("expanded_mla", operands.launch_as<ForwardBlock>(problem, 2, stream));
}

ffi::Error backward_handler(cudaStream_t stream, ffi::AnyBuffer q, ffi::AnyBuffer table,
                            ffi::AnyBuffer q_tails, ffi::AnyBuffer key_tails, Indices indices,
                            Integers starts, Integers ends, ffi::AnyBuffer d_out, Floats shift,
                            Floats bias, ffi::Result<ffi::AnyBuffer> d_q,
                            ffi::Result<Floats> d_table, ffi::Result<Floats> d_key_tails,
                            ffi::Result<Scratch> scratch, float scale) {
  const Expanded operands = {
      {q, table, table, indices, starts, ends, {}, *scratch, scale}, q_tails, key_tails};
  BackwardProblem problem = {};
  if (ffi::Error error = operands.read(problem); error.failure()) return error;
  if (!operands.holds(d_out, operands.heads() * operands.value_channels()) ||
      !operands.is_like_q(*d_q) || shift.element_count() != operands.heads() ||
      bias.element_count() != operands.heads() ||
      d_table->element_count() != table.element_count() ||
      d_key_tails->element_count() != key_tails.element_count()) {
    return ffi::Error::InvalidArgument(
        "expanded_mla's backward pass takes d_out like out and two terms [B, T, H], and gives d_q "
        "like q and sums like the keys and their tails");
  }
  problem.d_out = bytes(d_out);
  problem.shift = shift.typed_data(), problem.bias = bias.typed_data();
  problem.d_q = bytes(*d_q);
  problem.sums[0] = d_table->typed_data(),
  problem.sums[1] = d_table->typed_data() + operands.body();
  problem.tail_sums = d_key_tails->typed_data();
  const auto run = [&] {
    JAX_DSA_TRY(cudaMemsetAsync(problem.sums[0], 0, d_table->size_bytes(), stream));
    JAX_DSA_TRY(cudaMemsetAsync(problem.tail_sums, 0, d_key_tails->size_bytes(), stream));
    return operands.launch_as<BackwardBlock>(problem, 2 + sizeof(float), stream);
  };
  return launch_error("expanded_mla's backward pass", run());
}

auto leading_operands() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .Arg<ffi::AnyBuffer>()  // q
      .Arg<ffi::AnyBuffer>()  // table
      .Arg<ffi::AnyBuffer>()  // q_tails
      .Arg<ffi::AnyBuffer>()  // key_tails
      .Arg<Indices>()         // indices
      .Arg<Integers>()        // starts
      .Arg<Integers>();       // ends
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaExpandedMlaV1, forward_handler,
                              leading_operands()
                                  .Ret<ffi::AnyBuffer>()  // out
                                  .Ret<Floats>()          // lse
                                  .Ret<Scratch>()         // scratch
                                  .Attr<float>("scale"),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaExpandedMlaBackwardV1, backward_handler,
                              leading_operands()
                                  .Arg<ffi::AnyBuffer>()  // d_out
                                  .Arg<Floats>()          // shift
                                  .Arg<Floats>()          // bias
                                  .Ret<ffi::AnyBuffer>()  // d_q
                                  .Ret<Floats>()          // d_table
                                  .Ret<Floats>()          // d_key_tails
                                  .Ret<Scratch>()         // scratch
                                  .Attr<float>("scale"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_dsa::sm90::attention::grouped
