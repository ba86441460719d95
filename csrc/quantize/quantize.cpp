#include <cstring>
#include <mutex>
#include <vector>

#include "platform/system.h"
#include "quantize/tiling.h"

namespace restride::quantize {
namespace {

// One thread's work on tiles.
class TileEncoder {
 public:
  TileEncoder(const BlockedArray& array, const Tiling& tiling, const Encoder& encoder)
      : array_(array),
        tiling_(tiling),
        encoder_(encoder),
        block_(tiling.last().block),
        stage_(new char[tiling.staged_bytes()]),
        scales_(make_scratch<float>(tiling.most_blocks())),
        factors_(make_scratch<float>(tiling.most_blocks())) {}

  int findings() const { return findings_; }

  // The tile is whole blocks.
  void quantize(const Tile& tile, const Tile& next) {
    start(tile);
    const Size blocks = measure(tile), size = encoder_.scale_size;
    findings_ |= encoder_.find_scales(scales(), factors_.get(), blocks, array_.global_scale);
    if (array_.scales.first) {
      for_each_block_row(tile, [&](char* stored, Size first) {
        std::memcpy(stored, scales() + first * size, row_blocks_ * size);
      });
    }
    encode(tile, tiling_.values_between(tile, next));
  }

  // For blocks that span tiles, first: raises the array's scales to the largest magnitudes.
  void add_largest(const Tile& tile, os::Mutex& mutex) {
    start(tile);
    measure(tile);
    const std::lock_guard lock(mutex);
    for_each_block_row(tile, [&](char* stored, Size first) {
      encoder_.measure[0](reinterpret_cast<float*>(stored),
                          reinterpret_cast<const char*>(&factors_[first]), row_blocks_, 1);
    });
  }

  // And then, once the scales have been found.
  void encode_with_scales(const Tile& tile, const Tile& next) {
    start(tile);
    for_each_block_row(tile, [&](char* stored, Size first) {
      std::memcpy(&factors_[first], stored, row_blocks_ * sizeof(float));
    });
    encode(tile, tiling_.is_staged() ? tiling_.values_between(tile, next) : kLead);
  }

 private:
  char* scales() { return reinterpret_cast<char*>(scales_.get()); }

  void start(const Tile& tile) {
    columns_ = tile[tile.size() - 1];
    first_block_ = columns_.first_block(block_), row_blocks_ = columns_.blocks(block_);
    if (tiling_.is_staged()) tiling_.fetch(stage_.get(), tile);
  }

  const char* values_of(const Row& row) const {
    return tiling_.values_of(row, columns_.start, stage_.get());
  }

  // Calls visit(the array's scales, the index of the tile's).
  template <class Visit>
  void for_each_block_row(const Tile& tile, Visit visit) const {
    char* const first = array_.scales.first + first_block_ * tiling_.last().scales;
    tiling_.for_each_row(tile, [&](const Row& row) {
      if (row.starts_block) visit(first + row.scales, row.block_row * row_blocks_);
    });
  }

  // Leaves the largest values in `factors_`, and returns their number.
  Size measure(const Tile& tile) {
    const auto kernel = encoder_.measure[tiling_.value_type()];
    const Size head = std::min(columns_.length, (block_ - columns_.start % block_) % block_);
    const Size whole = (columns_.length - head) / block_, tail = (columns_.length - head) % block_;
    const Size size = tiling_.value_size();
    Size blocks = 0;
    tiling_.for_each_row(tile, [&](const Row& row) {
      float* largest = &factors_[row.block_row * row_blocks_];
      if (row.starts_block) std::fill_n(largest, row_blocks_, 0.0f), blocks += row_blocks_;
      const char* const src = values_of(row);
      if (head) kernel(largest++, src, 1, head);
      if (whole) kernel(largest, src + head * size, whole, block_);
      if (tail) kernel(largest + whole, src + (columns_.length - tail) * size, 1, tail);
    });
    return blocks;
  }

  // Memory would idle while a row is encoded, so that row's share of the values `lead` bytes on is
  // fetched. In a transposed source, the rows that share lines each take some of the columns.
  Ahead ahead_of(const Row& row, Span span, Size lead, const char* data) const {
    const Size stride = tiling_.last().values, per_line = kLine / tiling_.value_size();
    const bool is_transposed = tiling_.is_transposed();
    const Size column =
        span.start + (is_transposed ? row.index % per_line * span.length / per_line : 0);
    const auto first = reinterpret_cast<std::uintptr_t>(array_.values.first);
    return {first + row.values + column * stride + lead, is_transposed ? stride : stride * per_line,
            data + kLead / 4};
  }

  void encode(const Tile& tile, Size lead) {
    tiling_.for_each_row(tile, [&](const Row& row) {
      for (Size done = 0; done < columns_.length; done += kStrip) {
        const Span span{columns_.start + done, std::min(kStrip, columns_.length - done)};
        char* const data = array_.data + row.data + tiling_.packing().bytes_of(span.start);
        encode_strip(data, values_of(row) + done * tiling_.value_size(), span,
                     row.block_row * row_blocks_ + span.first_block(block_) - first_block_,
                     ahead_of(row, span, lead, data));
      }
    });
  }

  void encode_strip(char* data, const char* src, Span span, Size first_factor, Ahead ahead) {
    const auto kernel = encoder_.encode[tiling_.value_type()];
    const float* const factors = spreader_.spread(&factors_[first_factor], block_, span);
    const int shift = spreader_.shift();
    const Size whole = span.length & -kStep, rest = span.length - whole;
    char* const out = encoder_.pack ? bytes_ : data;
    kernel(out, src, whole, {factors, nullptr, shift}, ahead);
    if (rest) {
      char in[kStep * sizeof(float)] = {}, codes[kStep];
      std::memcpy(in, src + whole * tiling_.value_size(), rest * tiling_.value_size());
      kernel(codes, in, kStep, {factors + (whole >> shift), nullptr, shift}, ahead);
      std::memcpy(out + whole, codes, rest);
    }
    if (encoder_.pack)
      encoder_.pack(data, bytes_, scales() + first_factor * encoder_.scale_size, span.length);
  }

  const BlockedArray& array_;
  const Tiling& tiling_;
  const Encoder& encoder_;
  const Size block_;  // along a row
  const std::unique_ptr<char[]> stage_;
  const std::unique_ptr<float[]> scales_, factors_;  // of the tile's blocks
  Span columns_{};
  Size first_block_ = 0, row_blocks_ = 0;
  int findings_ = 0;
  FactorSpreader spreader_;
  alignas(kLine) char bytes_[kStrip];
};

using Workers = std::vector<std::unique_ptr<TileEncoder>>;

Workers make_workers(const BlockedArray& array, const Tiling& tiling, const Encoder& encoder) {
  Workers workers(tiling.threads());
  for (auto& worker : workers) worker = std::make_unique<TileEncoder>(array, tiling, encoder);
  return workers;
}

void find_largest(const BlockedArray& array, const Tiling& tiling, const Workers& workers) {
  os::Mutex mutex;
  std::memset(array.scales.first, 0, tiling.blocks() * sizeof(float));
  tiling.for_each_tile([&](int thread, const Tile& tile, const Tile&) {
    workers[thread]->add_largest(tile, mutex);
  });
}

// Turns the largest magnitudes in `scales` into float32 scales.
int find_scales_in_place(char* scales, Size count, const Encoder& encoder) {
  const DefaultFloatMode mode;
  int findings = 0;
  for (Size done = 0; done < count; done += kStep) {
    float factors[kStep];
    char found[sizeof factors], *const stored = scales + done * sizeof(float);
    const Size length = std::min(kStep, count - done);
    std::memcpy(factors, stored, length * sizeof(float));
    findings |= encoder.find_scales(found, factors, length, 1);
    std::memcpy(stored, found, length * sizeof(float));
  }
  return findings;
}

}  // namespace

const Encoder* find_encoder(Codes codes, Rule rule, const Settings& settings) {
  const Encoder& encoder = kernels_for(settings).encoders[int(codes)][int(rule)];
  return encoder.find_scales ? &encoder : nullptr;
}

float largest_magnitude(const BlockedArray& array, const Settings& settings) {
  float largest;
  BlockedArray whole{array.axes, Codes::Int8, nullptr, array.values, {}, {}, 1};
  whole.scales.first = reinterpret_cast<char*>(&largest);
  for (BlockAxis& axis : whole.axes) axis = {axis.extent, axis.extent, axis.values, 0, 0, 0};
  whole.axes.sort_by([](const BlockAxis& axis) { return -std::abs(axis.values); });
  const Tiling tiling(whole, true, settings);
  const Encoder& encoder = *find_encoder(Codes::Int8, Rule::Ratio, settings);
  find_largest(whole, tiling, make_workers(whole, tiling, encoder));
  return largest;
}

int quantize(const BlockedArray& array, const Encoder& encoder, float largest,
             const Settings& settings) {
  const Tiling tiling(array, true, settings);
  const Workers workers = make_workers(array, tiling, encoder);
  const bool is_one_ratio = encoder.scale_size == sizeof(float) && tiling.blocks() == 1;
  const bool is_known = is_one_ratio && !(largest < 0);
  int findings = 0;
  if (tiling.has_whole_blocks() && !is_known) {
    tiling.for_each_tile([&](int thread, const Tile& tile, const Tile& next) {
      workers[thread]->quantize(tile, next);
    });
    for (const auto& worker : workers) findings |= worker->findings();
    return findings;
  }
  if (is_one_ratio) {
    if (!is_known) largest = largest_magnitude(array, settings);
    std::memcpy(array.scales.first, &largest, sizeof largest);
  } else {
    find_largest(array, tiling, workers);
  }
  findings = find_scales_in_place(array.scales.first, tiling.blocks(), encoder);
  tiling.for_each_tile([&](int thread, const Tile& tile, const Tile& next) {
    workers[thread]->encode_with_scales(tile, next);
  });
  return findings;
}

}  // namespace restride::quantize
