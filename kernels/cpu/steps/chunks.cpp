#include "steps/chunks.h"

namespace gemmserve::GEMMSERVE_LAYER {

Cycle channel_cycle(const Fields& fields, Fields::Path path) {
  const uint8_t* values = fields.array<uint8_t>(path);
  const Shape shape = fields.shape("input");
  const bool level = !values || std::memcmp(values, values + 4, (shape[1] - 1) * 4) == 0;
  return level ? Cycle{values} : Cycle{values, shape[1], shape[2]};
}

CycleReader::CycleReader(const Cycle& cycle) : cycle_(cycle) {
  const size_t period = cycle.count * cycle.run;
  if (cycle.values && period <= kChunk) expand(0, period + kChunk);
}

const int32_t* CycleReader::at(size_t first) {
  if (!cycle_.values) return nullptr;
  if (cycle_.count == 1) return buffer_;
  const size_t period = cycle_.count * cycle_.run;
  first %= period;
  if (period <= kChunk) return buffer_ + first;
  if (cycle_.run == 1 && first + kChunk <= period) {
    return static_cast<const int32_t*>(cycle_.values) + first;
  }
  const size_t channel = first % cycle_.run + kChunk <= cycle_.run ? first / cycle_.run : SIZE_MAX;
  if (channel == SIZE_MAX || channel != channel_) expand(first, kChunk);
  channel_ = channel;
  return buffer_;
}

void CycleReader::expand(size_t first, size_t length) {
  const auto* values = static_cast<const int32_t*>(cycle_.values);
  const size_t run = cycle_.count == 1 ? length : cycle_.run;
  size_t channel = first / run, skipped = first % run;
  for (size_t done = 0; done < length; skipped = 0) {
    const size_t piece = min(run == 1 ? cycle_.count - channel : run - skipped, length - done);
    if (run == 1) {
      std::memcpy(buffer_ + done, values + channel, piece * 4);
      channel = 0;
    } else {
      const I32 value = splat<I32>(load<int32_t>(values + channel));
      for (size_t i = 0; i < piece; i += kLanes) store(buffer_ + done + i, value);
      if (++channel == cycle_.count) channel = 0;
    }
    done += piece;
  }
}

}  // namespace gemmserve::GEMMSERVE_LAYER
