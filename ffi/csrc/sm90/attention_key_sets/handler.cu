// The XLA FFI handler of sparse MLA over key sets. README.md gives the format of the call.

#include "sm90/attention_forward/split_results.cuh"
#include "sm90/attention_key_sets/kernel.cuh"

namespace jax_dsa::sm90::attention::key_sets {
namespace {

using Rows = ffi::BufferR2<ffi::S32>;
using Indices = ffi::BufferR3<ffi::S32>;
using Bytes = ffi::BufferR3<ffi::U8>;

constexpr int64_t kLargestCount = 1 << 30;

struct SetOperands {
  ffi::AnyBuffer values;
  Bytes scales;
  Rows page_table;
  Indices indices;
  Rows starts, ends;
  int32_t format;

  bool holds_vectors_like(ffi::AnyBuffer q) const {
    const auto shape = values.dimensions();
    const int64_t channels = q.dimensions()[3];
    if (shape.size() != 3) return false;
    if (Format(format) == Format::kPlain) {
      return values.element_type() == q.element_type() && shape[2] == channels;
    }
    const Layout layout = layout_of(Format(format));
    return q.element_type() == ffi::BF16 && values.element_type() == ffi::U8 &&
           layout.channels() == channels && layout.value_bytes() == shape[2] &&
           scales.element_count() == shape[0] * shape[1] * layout.scale_bytes;
  }

  bool read(KeySet& set, ffi::AnyBuffer q) const {
    if (!values.element_count()) return true;
    if (!holds_vectors_like(q)) return false;
    const int64_t entries = q.dimensions()[0], queries = entries * q.dimensions()[1];
    const int64_t pages = values.dimensions()[0], page_size = values.dimensions()[1];
    const bool is_paged = page_table.element_count();
    const int64_t max_pages = is_paged ? page_table.dimensions()[1] : 1;
    const int64_t slots = indices.element_count() ? indices.dimensions()[2] : 0;
    if ((is_paged ? page_table.dimensions()[0] : pages) != entries ||
        indices.element_count() != queries * slots || !is_empty_or_holds(starts, queries) ||
        !is_empty_or_holds(ends, queries) ||
        std::max({pages * page_size, max_pages * page_size, slots}) > kLargestCount) {
      return false;
    }
    set = {bytes(values),
           reinterpret_cast<const char*>(data_or_null(scales)),
           data_or_null(page_table),
           data_or_null(indices),
           data_or_null(starts),
           data_or_null(ends)};
    set.slots = slots, set.positions = max_pages * page_size;
    set.pages = pages, set.max_pages = max_pages, set.page_size = page_size;
    set.format = Format(format);
    set.value_bytes = layout_of(set.format).value_bytes();
    set.scale_bytes = layout_of(set.format).scale_bytes;
    return true;
  }
};

ffi::Error forward_handler(cudaStream_t stream, ffi::AnyBuffer q, Floats sinks,
                           ffi::AnyBuffer values_0, Bytes scales_0, Rows page_table_0,
                           Indices indices_0, Rows starts_0, Rows ends_0, ffi::AnyBuffer values_1,
                           Bytes scales_1, Rows page_table_1, Indices indices_1, Rows starts_1,
                           Rows ends_1, ffi::Result<ffi::AnyBuffer> out, ffi::Result<Floats> lse,
                           ffi::Result<ffi::AnyBuffer> split_out, ffi::Result<Floats> split_lse,
                           float scale, int32_t format_0, int32_t format_1) {
  const SetOperands sets[] = {
      {values_0, scales_0, page_table_0, indices_0, starts_0, ends_0, format_0},
      {values_1, scales_1, page_table_1, indices_1, starts_1, ends_1, format_1}};
  Problem problem = {};
  if (!holds_queries(q) || !sets[0].read(problem.sets[0], q) || !sets[1].read(problem.sets[1], q)) {
    return ffi::Error::InvalidArgument(
        "sparse_mla takes q[B, T, H, 512 or 576] and two sets of up to 2^30 keys like it, each "
        "with "
        "any page table [B, max_pages], indices [B, T, k] and windows [B, T]");
  }
  const size_t queries = q.dimensions()[0] * q.dimensions()[1];
  const size_t splits = std::max<size_t>(split_lse->dimensions()[0] / queries, 1);
  if (ffi::Error error = divide_work(problem, q, splits, scale); error.failure()) return error;
  if (ffi::Error error = read_results(problem, q, sinks, *out, *lse); error.failure()) return error;
  const auto combine = forward::split_results(problem, q, *split_out, *split_lse);
  if (!combine) return combine.error();
  return launch_error("sparse_mla", for_latents_of(q, [&](auto element, auto has_tail) {
                        JAX_DSA_TRY((launch<decltype(element), has_tail>(problem, stream)));
                        return forward::launch_combine<decltype(element)>(*combine, stream);
                      }));
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaKeySetsV1, forward_handler,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::AnyBuffer>()  // q
                                  .Arg<Floats>()          // sinks
                                  .Arg<ffi::AnyBuffer>()  // values_0
                                  .Arg<Bytes>()           // scales_0
                                  .Arg<Rows>()            // page_table_0
                                  .Arg<Indices>()         // indices_0
                                  .Arg<Rows>()            // starts_0
                                  .Arg<Rows>()            // ends_0
                                  .Arg<ffi::AnyBuffer>()  // values_1
                                  .Arg<Bytes>()           // scales_1
                                  .Arg<Rows>()            // page_table_1
                                  .Arg<Indices>()         // indices_1
                                  .Arg<Rows>()            // starts_1
                                  .Arg<Rows>()            // ends_1
                                  .Ret<ffi::AnyBuffer>()  // out
                                  .Ret<Floats>()          // lse
                                  .Ret<ffi::AnyBuffer>()  // split_out
                                  .Ret<Floats>()          // split_lse
                                  .Attr<float>("scale")
                                  .Attr<int32_t>("format_0")
                                  .Attr<int32_t>("format_1"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_dsa::sm90::attention::key_sets
