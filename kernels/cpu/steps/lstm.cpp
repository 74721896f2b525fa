// Lstm. Each step is one product of the whole batch with the recurrent weights of all gates, then
// the gates of each row, then the projection.
#include <optional>

#include "products/multiply.h"
#include "steps/lanes.h"
#include "steps/lstm_math.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

using fixed::Scaler;

enum Gate { kForget, kCell, kOutput, kInput, kGates };

constexpr size_t kCyclesPerCell = 12;

std::vector<Scaler> scalers(const Fields& fields, Fields::Path path) {
  if (!fields.has(path)) return {};
  const int32_t* multipliers = fields.array<int32_t>(path + ".multiplier");
  const int32_t* exponents = fields.array<int32_t>(path + ".exponent");
  std::vector<Scaler> result(fields.size(path + ".multiplier"));
  for (size_t i = 0; i < result.size(); ++i) result[i] = {multipliers[i], exponents[i]};
  return result;
}

GEMMSERVE_INLINE I32 sat16(I32 x) { return clamp(x, splat<I32>(INT16_MIN), splat<I32>(INT16_MAX)); }

// Saturates.
GEMMSERVE_INLINE void store_words(int16_t* to, I32 x) {
  const I16 words = to_words(x, x);
  __builtin_memcpy(to, &words, sizeof words / 2);
}

// All that happens to one row between the two products. Rows of its own are padded to whole
// vectors.
class Cells {
 public:
  explicit Cells(const Fields& fields)
      : gates(fields.shape("gate_inputs")[2]),
        count(fields.shape("gate_inputs")[3]),
        padded(round_up(count, kVectorBytes)),
        hidden_zero_point(fields.integer("hidden_zero_point")),
        recurrent_(scalers(fields, "rescale")),
        peephole_(scalers(fields, "peephole.rescale")),
        norm_(scalers(fields, "layer_norm.rescale")),
        hidden_(scalers(fields, "hidden_rescale")[0]),
        peephole_weights_(fields.operand("peephole.weights")),
        norm_weights_(fields.operand("layer_norm.weights")),
        norm_bias_(fields.operand("layer_norm.bias")),
        variance_floor_(fields.array<int32_t>("layer_norm.variance_floor")),
        exponent_(fields.integer("cell_exponent")),
        low_(fields.integer("cell_low")),
        high_(fields.integer("cell_high")) {}

  struct Row {
    const int16_t* from_input;
    const int32_t* from_state;
    int16_t* cell;  // padded
    uint8_t* hidden;
  };

  // `values` has room for a padded row of each gate.
  void advance(const Run& run, const Row& row, int16_t* values) const {
    const auto open = [&](Gate gate) {
      int16_t* z = values + gate * padded;
      sum_shares(run, row, gate, z);
      if (!norm_.empty()) normalize(run, gate, z);
      gate == kCell ? apply_tanh(z, 3, z) : apply_sigmoid(z);
      return z;
    };
    const int16_t *forget = open(kForget), *candidate = open(kCell);
    update(forget, gates == kGates ? open(kInput) : nullptr, candidate, row.cell);
    const int16_t* output = open(kOutput);
    int16_t* squashed = values + kCell * padded;
    apply_tanh(row.cell, 15 + exponent_, squashed);
    emit(output, squashed, row.hidden);
  }

  const size_t gates, count, padded;
  const int32_t hidden_zero_point;

 private:
  void sum_shares(const Run& run, const Row& row, Gate gate, int16_t* z) const {
    const size_t n = count, first = gate * n;
    const bool peeps = !peephole_.empty() && gate != kCell;
    const Scaler recurrent = recurrent_[gate], peephole = peeps ? peephole_[gate] : Scaler{};
    const int16_t *from_input = row.from_input + first, *cell = row.cell;
    const int32_t* from_state = row.from_state + first;
    const int16_t* weights = peeps ? run.at<int16_t>(peephole_weights_) + first : nullptr;
    for (size_t i = 0; i < n; i += kLanes) {
      I32 x = widen_first(from_input + i, n - i) + recurrent(widen_first(from_state + i, n - i));
      if (peeps) x = sat16(x) + peephole(widen_first(weights + i, n - i) * widen(cell + i));
      store_words(z + i, x);
    }
  }

  void normalize(const Run& run, Gate gate, int16_t* z) const {
    const int64_t n = count;
    int64_t sum = 0, squares = 0;
    for (int64_t i = 0; i < n; ++i) {
      sum += z[i];
      squares += z[i] * z[i];
    }
    const int64_t mean = 1024 * sum / n;
    const int64_t variance = (squares * ((1 << 20) / n) - mean * mean) / (1 << 20);
    const Scaler deviation =
        fixed::inverse_square_root(variance < 1 ? variance_floor_[gate] : variance);
    const Scaler scale = norm_[gate];
    const int16_t* weights = run.at<int16_t>(norm_weights_) + gate * n;
    const int32_t* bias = run.at<int32_t>(norm_bias_) + gate * n;
    for (int64_t i = 0; i < n; i += kLanes) {
      const I32 u = deviation(widen(z + i) * 1024 - int32_t(mean));
      const I32 x =
          fixed::weighted(u, widen_first(weights + i, n - i), widen_first(bias + i, n - i));
      store_words(z + i, scale(x));
    }
  }

  void apply_sigmoid(int16_t* z) const {
    for (size_t i = 0, n = count; i < n; i += 2 * kLanes) {
      store(z + i, fixed::sigmoid(load<I16>(z + i)));
    }
  }

  void apply_tanh(const int16_t* z, int integer_bits, int16_t* to) const {
    for (size_t i = 0, n = count; i < n; i += 2 * kLanes) {
      store(to + i, fixed::tanh(load<I16>(z + i), integer_bits));
    }
  }

  // Without an input gate, what is not kept is let in.
  void update(const int16_t* forget, const int16_t* input, const int16_t* candidate,
              int16_t* cell) const {
    const I32 low = splat<I32>(low_), high = splat<I32>(high_);
    const int shift = 30 + exponent_;
    for (size_t i = 0, n = count; i < n; i += kLanes) {
      const I32 kept = widen(forget + i), admitted = input ? widen(input + i) : INT16_MAX - kept;
      const I32 sum = fixed::away(kept * widen(cell + i), 15) +
                      fixed::away(admitted * widen(candidate + i), shift);
      store_words(cell + i, clamp(sum, low, high));
    }
  }

  void emit(const int16_t* output, const int16_t* squashed, uint8_t* hidden) const {
    const ByteNarrower narrow(Type::kInt8, hidden_zero_point, INT8_MIN, INT8_MAX);
    const Scaler scale = hidden_;
    for (size_t i = 0, n = count; i < n; i += 4 * kLanes) {
      I32 x[4];
      GEMMSERVE_UNROLL
      for (size_t v = 0, at = i; v < 4; ++v, at += kLanes) {
        x[v] = scale(widen(output + at) * widen(squashed + at));
      }
      store_first(hidden + i, narrow(x), n - i);
    }
  }

  std::vector<Scaler> recurrent_, peephole_, norm_;  // by gate, or empty
  Scaler hidden_;
  Operand peephole_weights_, norm_weights_, norm_bias_;
  const int32_t* variance_floor_;
  int32_t exponent_, low_, high_;
};

class Projection {
 public:
  Projection(const Fields& fields, const Isa& isa, size_t cells, size_t outputs)
      : weights(fields, "projection.weights", isa, {Type::kInt8, 1, cells, outputs, true}),
        bias_(fields.operand("projection.bias")),
        multipliers_(outputs, *fields.array<int32_t>("projection.rescale.multiplier")),
        exponents_(outputs, *fields.array<int32_t>("projection.rescale.exponent")) {
    stage_.columns = outputs;
    stage_.output_type = Type::kInt8;
    stage_.multiplier = multipliers_.data();
    stage_.exponent = exponents_.data();
    stage_.zero_point = fields.integer("output_zero_point");
    stage_.low = fields.integer("projection.low");
    stage_.high = fields.integer("projection.high");
  }

  Stage stage(const Run& run, uint8_t* output) const {
    Stage stage = stage_;
    stage.output = output;
    stage.sum_bias = run.at<int32_t>(bias_);
    return stage;
  }

  const Weights weights;

 private:
  Operand bias_;
  std::vector<int32_t> multipliers_, exponents_;
  Stage stage_;
};

class Lstm final : public Step {
 public:
  Lstm(const Fields& fields, const Isa& isa)
      : cells_(fields),
        steps_(fields.live_length("output", 0)),
        batch_(fields.live_length("output", 1)),
        most_rows_(fields.shape("output")[1]),
        outputs_(fields.shape("output")[2]),
        columns_(cells_.gates * cells_.count),
        zero_point_(fields.integer("output_zero_point")),
        weights_(fields, "weights", isa, {Type::kInt8, 1, outputs_, columns_, true}),
        gate_inputs_(fields.operand("gate_inputs")),
        state_in_(fields.operand("output_state")),
        cell_in_(fields.operand("cell_state")),
        output_(fields.operand("output")),
        state_out_(fields.operand("output_state_out")),
        cell_out_(fields.operand("cell_state_out")) {
    if (fields.has("projection")) projection_.emplace(fields, isa, cells_.count, outputs_);
  }

  std::string kernel() const override {
    return std::string("lstm_") + weights_.kernel(most_rows_).name;
  }

  void run(const Run& run) const override {
    const size_t steps = run.live(steps_), batch = run.live(batch_);
    const size_t count = cells_.count, padded = cells_.padded;
    const Weights::Packed recurrent(weights_, run);
    std::optional<Weights::Packed> projecting;
    if (projection_) projecting.emplace(projection_->weights, run);
    const Scratch sums(batch * columns_ * 4), hidden(batch * count), cell(batch * padded * 2);
    std::fill_n(cell.data<int16_t>(), batch * padded, 0);
    copy_cells(batch, run.at<int16_t>(cell_in_), count, cell.data<int16_t>(), padded);

    Stage raw;
    raw.output = sums.data();
    raw.columns = columns_;
    const uint8_t* state = run.at(state_in_);
    for (size_t step = 0; step < steps; ++step) {
      uint8_t* next = run.at(output_) + step * batch * outputs_;
      multiply(run, {state, Type::kInt8, batch, 1, zero_point_}, recurrent, nullptr, raw);
      advance(run, batch,
              {run.at<int16_t>(gate_inputs_) + step * batch * columns_, sums.data<int32_t>(),
               cell.data<int16_t>(), projection_ ? hidden.data() : next});
      if (projection_) {
        multiply(run, {hidden.data(), Type::kInt8, batch, 1, cells_.hidden_zero_point}, *projecting,
                 nullptr, projection_->stage(run, next));
      }
      state = next;
    }
    std::memcpy(run.at(state_out_), state, batch * outputs_);
    copy_cells(batch, cell.data<int16_t>(), padded, run.at<int16_t>(cell_out_), count);
  }

 private:
  void copy_cells(size_t batch, const int16_t* from, size_t from_stride, int16_t* to,
                  size_t to_stride) const {
    for (size_t r = 0; r < batch; ++r) {
      std::copy_n(from + r * from_stride, cells_.count, to + r * to_stride);
    }
  }

  void advance(const Run& run, size_t batch, const Cells::Row& top) const {
    const size_t cycles = batch * cells_.padded * kCyclesPerCell;
    run.threads.for_ranges(batch, 1, cycles, [&](size_t begin, size_t end) {
      const Scratch values(kGates * cells_.padded * 2);
      std::fill_n(values.data<int16_t>(), kGates * cells_.padded, 0);
      for (size_t r = begin; r < end; ++r) {
        const Cells::Row row{top.from_input + r * columns_, top.from_state + r * columns_,
                             top.cell + r * cells_.padded, top.hidden + r * cells_.count};
        cells_.advance(run, row, values.data<int16_t>());
      }
    });
  }

  Cells cells_;
  Length steps_, batch_;
  size_t most_rows_, outputs_, columns_;
  int32_t zero_point_;
  Weights weights_;
  std::optional<Projection> projection_;
  Operand gate_inputs_, state_in_, cell_in_, output_, state_out_, cell_out_;
};

}  // namespace

Step* make_lstm(const Fields& fields, const Isa& isa) { return new Lstm(fields, isa); }

}  // namespace gemmserve::GEMMSERVE_LAYER
