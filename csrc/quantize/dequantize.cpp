#include <cstring>
#include <vector>

#include "quantize/tiling.h"

namespace restride::quantize {
namespace {

constexpr ElementType kFloat32{Scalar::Float32, sizeof(float), false};
constexpr Size kMostFactors = kStrip + kStep;

// Reads scales or zero points, of any real type and stride, as kernels take them.
class PartReader {
 public:
  PartReader(const Part& part, Size stride, Size block, float by, const Settings& settings)
      : part_(part),
        stride_(stride),
        block_(block),
        by_(by),
        copies_(*settings.kernels),
        kernels_(kernels_for(settings)),
        cast_(part.type, kFloat32, {}, *copies_.casts) {}

  // `row` is in bytes.
  const float* read(Size row, Span span) {
    if (result_ && row == row_ && span.start == span_.start && span.length == span_.length)
      return result_;
    row_ = row, span_ = span;
    const char* src = part_.first + row + span.first_block(block_) * stride_;
    const Size count = span.blocks(block_), size = part_.type.size;
    if (stride_ != size && count > 1) {
      copies_.load(gathered_, src, stride_, count, size);
      src = gathered_;
    }
    char* const out = reinterpret_cast<char*>(of_blocks_);
    cast_.empty() ? void(std::memcpy(out, src, count * size)) : cast_.run(out, src, count);
    std::fill_n(of_blocks_ + count, kStep, 0.0f);
    kernels_.prepare_factors(of_blocks_, count, by_);
    return result_ = spreader_.spread(of_blocks_, block_, span);
  }

  int shift() const { return spreader_.shift(); }

 private:
  const Part part_;
  const Size stride_, block_;
  const float by_;
  const Kernels& copies_;
  const BlockKernels& kernels_;
  const CastChain cast_;
  const float* result_ = nullptr;  // for this row and span
  Size row_ = 0;
  Span span_{};
  FactorSpreader spreader_;
  alignas(kLine) float of_blocks_[kMostFactors];
  alignas(kLine) char gathered_[kStrip * sizeof(double) + kSlack];
};

// One thread's work on tiles.
class TileDecoder {
 public:
  TileDecoder(const BlockedArray& array, const Tiling& tiling, const Settings& settings)
      : array_(array),
        tiling_(tiling),
        copies_(*settings.kernels),
        kernels_(kernels_for(settings)),
        decoder_(kernels_.decoders[int(array.codes)]),
        streams_(!tiling.is_staged() && settings.tuning.streams_long_runs &&
                 tiling.volume() * tiling.value_size() >= settings.tuning.streamed_copy &&
                 tiling.last().extent * tiling.value_size() >= settings.tuning.dst_run),
        stage_(new char[tiling.staged_bytes()]) {
    const BlockAxis& axis = tiling.last();
    const auto reader = [&](const Part& part, Size stride, float by) {
      if (!part.first) return std::unique_ptr<PartReader>();
      return std::make_unique<PartReader>(part, stride, axis.block, by, settings);
    };
    scales_ = reader(array.scales, axis.scales, array.global_scale);
    zeros_ = reader(array.zeros, axis.zeros, 1);
  }

  void dequantize(const Tile& tile, const Tile& next) {
    const Span columns = tile[tile.size() - 1];
    const Size size = tiling_.value_size(), lead = tiling_.data_between(tile, next);
    tiling_.for_each_row(tile, [&](const Row& row) {
      char* const dst = tiling_.values_of(row, columns.start, stage_.get());
      for (Size done = 0; done < columns.length; done += kStrip) {
        const Span span{columns.start + done, std::min(kStrip, columns.length - done)};
        decode_strip(dst + done * size, row, span, lead);
      }
    });
    if (tiling_.is_staged()) tiling_.flush(stage_.get(), tile);
  }

 private:
  BlockFactors factors_of(const Row& row, Span span) {
    if (scales_) {
      const float* const scales = scales_->read(row.scales, span);
      return {scales, zeros_ ? zeros_->read(row.zeros, span) : nullptr, scales_->shift()};
    }
    const Size count = span.length >> decoder_.shift;
    kernels_.prepare_factors(own_scales_, count, 1);
    if (decoder_.has_offsets) kernels_.prepare_factors(own_offsets_, count, 1);
    return {own_scales_, own_offsets_, decoder_.shift};
  }

  void decode_strip(char* dst, const Row& row, Span span, Size lead) {
    const Size stride = tiling_.last().data, bytes = tiling_.packing().bytes_of(span.length);
    const char* codes = array_.data + row.data + tiling_.packing().bytes_of(span.start) * stride;
    const auto ahead =
        reinterpret_cast<const char*>(reinterpret_cast<std::uintptr_t>(codes) + lead);
    if (stride != 1) {
      copies_.load(gathered_, codes, stride, bytes, 1);
      codes = gathered_;
    }
    if (decoder_.unpack) {
      decoder_.unpack(carrier_, own_scales_, own_offsets_, codes, span.length);
      codes = carrier_;
    }
    BlockFactors factors = factors_of(row, span);

    const auto kernel = decoder_.decode[tiling_.value_type()];
    const Size whole = span.length & -kStep, rest = span.length - whole;
    const bool streams = streams_ && reinterpret_cast<std::uintptr_t>(dst) % 16 == 0;
    if (whole) kernel({dst, streams}, codes, whole, factors, ahead, bytes);
    if (!rest) return;
    char in[kStep * 2] = {}, out[kStep * sizeof(float)];
    std::memcpy(in, codes + whole * decoder_.carrier_size, rest * decoder_.carrier_size);
    factors.scales += whole >> factors.shift;
    if (factors.offsets) factors.offsets += whole >> factors.shift;
    kernel({out, false}, in, kStep, factors, in, 0);
    std::memcpy(dst + whole * tiling_.value_size(), out, rest * tiling_.value_size());
  }

  const BlockedArray& array_;
  const Tiling& tiling_;
  const Kernels& copies_;
  const BlockKernels& kernels_;
  const Decoder& decoder_;
  const bool streams_;
  const std::unique_ptr<char[]> stage_;
  std::unique_ptr<PartReader> scales_, zeros_;
  alignas(kLine) float own_scales_[(kStrip >> kLeastShift) + kStep] = {};  // from among the codes
  alignas(kLine) float own_offsets_[(kStrip >> kLeastShift) + kStep] = {};
  alignas(kLine) char carrier_[2 * kStrip];
  alignas(kLine) char gathered_[2 * kStrip];
};

}  // namespace

void dequantize(const BlockedArray& array, const Settings& settings) {
  const Tiling tiling(array, false, settings);
  std::vector<std::unique_ptr<TileDecoder>> workers(tiling.threads());
  for (auto& worker : workers) worker = std::make_unique<TileDecoder>(array, tiling, settings);
  tiling.for_each_tile([&](int thread, const Tile& tile,
                           const Tile& next) { workers[thread]->dequantize(tile, next); },
                       kernels_for(settings).fence);
}

}  // namespace restride::quantize
