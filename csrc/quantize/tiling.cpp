#include "quantize/tiling.h"

#include <atomic>
#include <cstdlib>
#include <new>
#include <numeric>

#include "platform/thread_pool.h"

namespace restride::quantize {

#if defined(__x86_64__)
namespace baseline {
extern const BlockKernels kKernels;
}
namespace avx2 {
extern const BlockKernels kKernels;
}
namespace avx512 {
extern const BlockKernels kKernels;
}

const BlockKernels& kernels_for(const Settings& settings) {
  const std::string_view name = settings.kernels->name;
  return name == "baseline" ? baseline::kKernels
         : name == "avx2"   ? avx2::kKernels
                            : avx512::kKernels;
}
#else
namespace neon {
extern const BlockKernels kKernels;
}

const BlockKernels& kernels_for(const Settings&) { return neon::kKernels; }
#endif

namespace {

constexpr Scalar kValueScalars[kValueTypes] = {Scalar::Float32, Scalar::Float16, Scalar::Bfloat16};

}  // namespace

Packing packing_of(Codes codes) {
  constexpr Packing kPackings[kCodes] = {{1, 1},    {1, 1},     {2, 1},     {2, 1},     {2, 1},
                                         {32, 34},  {32, 18},   {32, 20},   {32, 22},   {32, 24},
                                         {256, 84}, {256, 110}, {256, 144}, {256, 176}, {256, 210}};
  return kPackings[static_cast<int>(codes)];
}

Tiling::Tiling(const BlockedArray& array, bool wants_blocks, const Settings& settings)
    : values_(array.values), packing_(packing_of(array.codes)), settings_(settings) {
  merge_axes(array.axes);
  const Scalar* const known =
      std::find(std::begin(kValueScalars), std::end(kValueScalars), values_.type.scalar);
  const bool is_known = known != std::end(kValueScalars);
  value_type_ = is_known ? static_cast<int>(known - kValueScalars) : 0;
  is_staged_ = !is_known || values_.type.is_swapped || last().values != value_size();
  is_transposed_ = std::any_of(axes_.begin(), axes_.end(), [&](const BlockAxis& axis) {
    return axis.values && std::abs(axis.values) < std::abs(last().values);
  });
  // Only schemes with float32 scales can do without whole blocks. The others' are all short rows.
  const bool is_short_row =
      last().block <= kStep &&
      std::all_of(axes_.begin(), axes_.end() - 1, [](const auto& axis) { return axis.block == 1; });
  has_whole_blocks_ = wants_blocks;
  if (choose_tile(wants_blocks) > 32 * settings.tuning.largest_tile && !is_short_row) {
    has_whole_blocks_ = false;
    choose_tile(wants_blocks);
  }
  for (int i = 0; i < axes_.size(); ++i) tiles_ *= divide_up(axes_[i].extent, lengths_[i]);
  stage_pitch_ = lengths_.back() * value_size();
  if (stage_pitch_ % 512 == 0) stage_pitch_ += kLine;  // or its rows would evict one another

  Tuning& tuning = settings_.tuning;
  const Size bytes = volume_ * values_.type.size;
  const Size shares = (bytes + volume_) / std::max<Size>(1, tuning.thread_share);
  threads_ = shares > 1 ? int(std::min({shares, tiles_, Size{usable_threads(settings)}})) : 1;
  // A tile's copy is as far from the cache as the whole array is.
  settings_.threads = 1;
  if (bytes > tuning.unfetched_copy && wants_blocks)
    tuning.small_copy = tuning.cached_copy = tuning.unfetched_copy = 0;
  if (!wants_blocks && bytes >= tuning.streamed_copy) tuning.cached_copy = tuning.streamed_copy = 0;
}

void Tiling::merge_axes(const SmallVector<BlockAxis>& given) {
  for (int i = given.size() - 1; i >= 0; --i) {
    const BlockAxis& outer = given[i];
    volume_ *= outer.extent;
    if (outer.extent == 1) continue;
    if (!axes_.empty()) {
      BlockAxis& inner = axes_.back();
      const Size data_length = axes_.size() == 1 ? packing_.bytes_of(inner.extent) : inner.extent;
      const Size blocks = inner.extent / inner.block;
      const bool is_one_run =
          outer.values == inner.extent * inner.values && outer.data == data_length * inner.data;
      if (is_one_run && inner.block == inner.extent) {
        inner.block *= outer.block, inner.scales = outer.scales, inner.zeros = outer.zeros;
        inner.extent *= outer.extent;
        continue;
      }
      if (is_one_run && outer.block == 1 && inner.extent % inner.block == 0 &&
          outer.scales == blocks * inner.scales && outer.zeros == blocks * inner.zeros) {
        inner.extent *= outer.extent;
        continue;
      }
    }
    axes_.push_back(outer);
  }
  if (axes_.empty()) axes_.push_back({1, 1, values_.type.size, 1, 0, 0});
  std::reverse(axes_.begin(), axes_.end());
}

// Returns its volume.
Size Tiling::choose_tile(bool wants_blocks) {
  const Tuning& tuning = settings_.tuning;
  const int rank = axes_.size();
  // Values in a row. Memory is fastest in long runs, and a transposed tile needs them both ways.
  const Size run = is_transposed_ ? 2 * tuning.dst_run : tuning.strip;

  // Rows start on a byte of the codes, and are whole steps of a kernel if blocks allow it.
  const Size piece = last().block > kStep && has_whole_blocks_ ? 1 : kStep;
  const auto step_of = [&](int i) {
    const Size step = has_whole_blocks_ ? axes_[i].block : 1;
    return i < rank - 1 ? step : std::lcm(step, std::max(piece, packing_.values));
  };
  Size volume = 1;
  const auto grow = [&](int i, Size wanted) {
    volume /= lengths_[i];
    lengths_[i] = std::min(axes_[i].extent, round_up(std::max(wanted, lengths_[i]), step_of(i)));
    volume *= lengths_[i];
  };
  lengths_.truncate(0);
  for (int i = 0; i < rank; ++i) lengths_.push_back(1), grow(i, 1);
  grow(rank - 1, run);

  if (is_transposed_) {
    SmallVector<int> order;
    for (int i = 0; i < rank; ++i) order.push_back(i);
    order.sort_by([&](int i) { return std::abs(axes_[i].values); });
    Size wanted = divide_up(tuning.dst_run, 2 * value_size());
    for (const int i : order) grow(i, wanted), wanted = divide_up(wanted, lengths_[i]);
  }
  // A tile pays for its copy, or for sharing its blocks with other tiles.
  const bool is_dear = is_staged_ || wants_blocks != has_whole_blocks_;
  const Size enough =
      is_dear ? tuning.largest_tile * (is_staged_ ? 1 : 4) / value_size() : tuning.strip;
  for (int i = rank - 1; i >= 0; --i) grow(i, lengths_[i] * enough / volume);
  return volume;
}

Size Tiling::blocks() const {
  Size count = 1;
  for (const BlockAxis& axis : axes_) count *= axis.blocks();
  return count;
}

Size Tiling::staged_bytes() const {
  if (!is_staged_) return 0;
  return std::accumulate(lengths_.begin(), lengths_.end() - 1, stage_pitch_, std::multiplies<>());
}

Size Tiling::most_blocks() const {
  Size count = 1;
  for (int i = 0; i < axes_.size(); ++i) {
    const Size whole = divide_up(lengths_[i], axes_[i].block);
    count *= whole + (lengths_[i] % axes_[i].block && lengths_[i] < axes_[i].extent);
  }
  return count;
}

void Tiling::locate(Tile& tile, Size index) const {
  tile.truncate(axes_.size());
  for (int i = axes_.size() - 1; i >= 0; --i) {
    const Size count = divide_up(axes_[i].extent, lengths_[i]), start = index % count * lengths_[i];
    tile[i] = {start, std::min(lengths_[i], axes_[i].extent - start)};
    index /= count;
  }
}

// The first tile follows the last.
void Tiling::advance(Tile& tile) const {
  for (int i = axes_.size() - 1; i >= 0; --i) {
    const Size end = tile[i].start + tile[i].length, start = end < axes_[i].extent ? end : 0;
    tile[i] = {start, std::min(lengths_[i], axes_[i].extent - start)};
    if (start) return;
  }
}

Size Tiling::values_between(const Tile& from, const Tile& to) const {
  Size bytes = 0;
  for (int i = 0; i < axes_.size(); ++i) bytes += (to[i].start - from[i].start) * axes_[i].values;
  return bytes;
}

Size Tiling::data_between(const Tile& from, const Tile& to) const {
  Size bytes = 0;
  for (int i = 0; i < axes_.size(); ++i) {
    const Size distance = to[i].start - from[i].start;
    bytes += (i == axes_.size() - 1 ? packing_.bytes_of(distance) : distance) * axes_[i].data;
  }
  return bytes;
}

void Tiling::copy(char* stage, const Tile& tile, bool is_fetch) const {
  const ElementType staged{kValueScalars[value_type_], value_size(), false};
  SmallVector<Axis> axes;
  char* values = values_.first;
  Size pitch = staged.size;
  for (int i = axes_.size() - 1; i >= 0; --i) {
    const Size stride = axes_[i].values;
    values += tile[i].start * stride;
    axes.push_back({tile[i].length, is_fetch ? stride : pitch, is_fetch ? pitch : stride, 0, 0});
    pitch = i == axes_.size() - 1 ? stage_pitch_ : pitch * tile[i].length;
  }
  if (is_fetch) return Copy(axes, values_.type, staged, {}, settings_).run(stage, values);
  Copy(axes, staged, values_.type, {}, settings_).run(values, stage);
}

void Tiling::for_each_tile(const std::function<void(int, const Tile&, const Tile&)>& work,
                           void (*finish)()) const {
  const Size share = threads_ == 1 ? tiles_ : divide_up(tiles_, 16 * threads_);
  std::atomic<Size> taken{0};
  std::atomic<bool> is_out_of_memory{false};
  const auto run = [&](int thread) {
    const DefaultFloatMode mode;
    try {
      for (Size first; (first = taken.fetch_add(share)) < tiles_;) {
        Tile tile, next;
        locate(next, first);
        for (Size i = first; i < std::min(first + share, tiles_); ++i) {
          tile = next;
          advance(next);
          work(thread, tile, next);
        }
      }
    } catch (const std::bad_alloc&) {
      is_out_of_memory = true;
    }
    if (finish) finish();
  };
  threads_ > 1 ? run_with_helpers(threads_, run) : run(0);
  if (is_out_of_memory) throw std::bad_alloc();
}

const float* FactorSpreader::spread(const float* of_blocks, Size block, Span span) {
  const Size phase = span.start % block;
  if (phase + span.length <= block) return shift_ = 62, of_blocks;
  // The longest power of two within which the factor never changes.
  shift_ = __builtin_ctzll(block | phase);
  if (shift_ < kLeastShift) shift_ = 0;
  if (block == Size{1} << shift_) return of_blocks;
  const Size count = ((span.length - 1) >> shift_) + 1, repeats = block >> shift_;
  for (Size done = 0, end = repeats - (phase >> shift_); done < count; end += repeats) {
    const float factor = *of_blocks++;
    // Eight at a time: the next block overwrites what is too much.
    for (end = std::min(end, count); done < end; done += 8) std::fill_n(spread_ + done, 8, factor);
    done = end;
  }
  return spread_;
}

}  // namespace restride::quantize
