// Works on strips of up to four vectors of columns: it loads a strip's parameters, then walks down
// the rows.
#include "products/stage.h"

#include "steps/halves.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

struct Strip {
  const Stage& stage;
  const Sums& sums;
  size_t first;  // within the sums
  size_t width;

  size_t column() const { return sums.column + first; }
  size_t origin() const { return sums.row * stage.columns + column(); }
  size_t output_stride() const { return stage.columns * sums.row_step; }  // in elements
  uint8_t* top() const { return sums.data + first * 4; }

  // Where the results go.
  Strided destination() const {
    const size_t element = size_of(stage.output_type);
    if (element > 1) {
      return {static_cast<uint8_t*>(stage.output) + origin() * element, output_stride() * element};
    }
    const auto [bytes, stride] = stage.bytes(sums);
    return {bytes + first, stride};
  }

  // Vector `v` of a per-channel parameter.
  template <class V>
  GEMMSERVE_INLINE V channels(const Lane<V>* values, size_t v, V absent = V{}) const {
    return values ? load_first<V>(values + column() + v * kLanes, bytes(v)) : absent;
  }

  // What the input's zero point adds to vector `v`.
  GEMMSERVE_INLINE I32 correction(size_t v) const {
    if (!sums.column_sums) return I32{};
    return load_first<I32>(sums.column_sums + first + v * kLanes, bytes(v)) * -sums.zero_point;
  }

  GEMMSERVE_INLINE size_t bytes(size_t v) const { return (width - v * kLanes) * 4; }
};

template <Form F, size_t Vectors>
void write_rows(const Requantizer& prepared, Strided sums, Strided bytes, size_t rows) {
  const Requantizer requantizer = prepared;  // into registers
  for (; rows > 0; --rows, sums.data += sums.stride, bytes.data += bytes.stride) {
    I32 row[1][Vectors];
    GEMMSERVE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) {
      row[0][v] = load<I32>(sums.data + v * sizeof(I32)) + requantizer.offsets[v];
    }
    prepared.saturate(row);
    requantizer.rescale<F>(row);
    requantizer.store_rows(row, bytes.data, 0);
  }
}

template <Form F>
auto writer_of_rows(size_t width) {
  constexpr decltype(&write_rows<F, 1>) by_vectors[] = {write_rows<F, 1>, write_rows<F, 2>,
                                                        write_rows<F, 3>, write_rows<F, 4>};
  return by_vectors[(width - 1) / kLanes];
}

template <Form F>
void fill(Requantizer& __restrict requantizer, const Strip& strip) {
  constexpr bool kFused = F == Form::kFused || F == Form::kSignedFused;
  const Stage& stage = strip.stage;
  I32 large{};
  for (size_t v = 0; v * kLanes < strip.width; ++v) {
    const I32 bias = strip.channels<I32>(stage.sum_bias, v);
    const I32 multiplier = strip.channels<I32>(stage.multiplier, v);
    large |= (bias >= stage.bias_limit) | (bias <= -stage.bias_limit);
    QuickRescaler& rescaler = requantizer.rescalers[v];
    if (F == Form::kFloat) {
      rescaler.multiplier = multiplier;
      requantizer.least[v] = U32((bias < -kSmallSum) & INT32_MIN);
      requantizer.most[v] = U32(~((bias > kSmallSum) & INT32_MIN));
    } else if (kFused) {
      rescaler.set_fused(stage.rule, multiplier, strip.channels<I32>(stage.exponent, v));
    } else {
      rescaler.set_fixed(stage.rule, multiplier, strip.channels<I32>(stage.exponent, v));
    }
    requantizer.offsets[v] = bias + strip.correction(v) + (kFused ? rescaler.origin : I32{});
  }
  const int32_t offset = stage.zero_point - (kFused ? QuickRescaler::kFusedExcess : 0);
  requantizer.narrow = ByteNarrower(stage.output_type, offset, stage.low, stage.high);
  requantizer.width = strip.width;
  requantizer.form = F;
  requantizer.write_rows = writer_of_rows<F>(strip.width);
  requantizer.may_wrap = any(large);
}

// Any integer output, for vector `v` of a strip.
void write_integers(const Strip& strip, size_t v) {
  const Stage& stage = strip.stage;
  const I32 correction = strip.correction(v), bias = strip.channels<I32>(stage.sum_bias, v);
  const I32 multiplier = strip.channels<I32>(stage.multiplier, v);
  const I32 exponent = strip.channels<I32>(stage.exponent, v);
  const I32 low = splat<I32>(stage.low), high = splat<I32>(stage.high);
  const I32 zero_point = splat<I32>(stage.zero_point);
  const size_t element = size_of(stage.output_type), stride = strip.sums.stride;
  const size_t size = min(strip.width - v * kLanes, kLanes) * element;
  const uint8_t* from = strip.top() + v * sizeof(I32);
  auto [to, to_stride] = strip.destination();
  to += v * kLanes * element;
  for (size_t rows = strip.sums.rows; rows > 0; --rows) {
    I32 x = add_saturated(load<I32>(from) + correction, bias);
    if (stage.multiplier) x = rescale(stage.rule, x, multiplier, exponent);
    x = clamp(add_saturated(x, zero_point), low, high);
    const U8 narrowed = element == 4   ? U8(x)
                        : element == 2 ? U8(to_words(x, x))
                                       : to_bytes(x & 0xff, x, x, x, I16{});
    store_first(to, narrowed, size);
    from += stride;
    to += to_stride;
  }
}

// The fields of a float stage that a loop is made for. Scaling by 1 and adding -0 change no bit.
enum class Floats {
  kPlain,   // float32 sums, with no addend or row scale
  kLinear,  // int32 sums, with no bias of their own, beta or bounds
  kHalves,  // the same into float16, with no addend
  kGeneral,
};

template <size_t Vectors, Floats Kind>
void write_floats(const Strip& strip) {
  constexpr bool kPlain = Kind == Floats::kPlain, kGeneral = Kind == Floats::kGeneral;
  constexpr bool kHalves = Kind == Floats::kHalves;
  const Stage& stage = strip.stage;
  I32 corrections[Vectors], sum_biases[Vectors];
  F32 scales[Vectors], biases[Vectors];
  GEMMSERVE_UNROLL
  for (size_t v = 0; v < Vectors; ++v) {
    corrections[v] = strip.correction(v);
    sum_biases[v] = strip.channels<I32>(stage.sum_bias, v);
    scales[v] = strip.channels<F32>(stage.scale, v, splat<F32>(1));
    biases[v] = strip.channels<F32>(stage.bias, v, splat<F32>(-0.0f));
  }
  const F32 low = splat<F32>(stage.float_low), high = splat<F32>(stage.float_high);
  const size_t from_stride = strip.sums.stride, to_stride = strip.output_stride(),
               rows = strip.sums.rows, last_count = strip.bytes(Vectors - 1) / 4;
  const uint8_t* from = strip.top();
  const float* const row_scales = kPlain ? nullptr : stage.row_scale;
  const float* const addend = kPlain || kHalves ? nullptr : stage.addend;
  auto* const output = static_cast<std::conditional_t<kHalves, Half, float>*>(stage.output);
  const size_t top = strip.sums.row;
  for (size_t r = 0, at = strip.origin(); r < rows; ++r, from += from_stride, at += to_stride) {
    const float row_scale = row_scales ? row_scales[top + r] : 1;
    GEMMSERVE_UNROLL
    for (size_t v = 0; v < Vectors; ++v) {
      const size_t count = v + 1 < Vectors ? kLanes : last_count;
      F32 x = load<F32>(from + v * sizeof(F32));
      if (kGeneral ? !stage.float_sums : !kPlain) {
        const I32 sum = I32(x) + corrections[v];
        x = to_float(kGeneral ? add_saturated(sum, sum_biases[v]) : sum);
      }
      x *= kPlain ? scales[v] : scales[v] * row_scale;
      if (addend) x += (kGeneral ? stage.beta : 1) * load_floats(addend + at + v * kLanes, count);
      x += biases[v];
      if (kPlain || kGeneral) x = clamp(x, low, high);
      store_floats(output + at + v * kLanes, kHalves ? x : canonical(x), count);
    }
  }
}

template <Floats Kind>
void write_floats(const Strip& strip) {
  constexpr decltype(&write_floats<1, Kind>) by_vectors[] = {
      write_floats<1, Kind>, write_floats<2, Kind>, write_floats<3, Kind>, write_floats<4, Kind>};
  by_vectors[(strip.width - 1) / kLanes](strip);
}

void finish_strip(const Strip& strip) {
  const Stage& stage = strip.stage;
  if (stage.output_type == Type::kFloat16) return write_floats<Floats::kHalves>(strip);
  if (stage.output_type == Type::kFloat32) {
    if (stage.float_sums && !stage.addend && !stage.row_scale) {
      return write_floats<Floats::kPlain>(strip);
    }
    const bool linear = !stage.float_sums && !stage.sum_bias && stage.beta == 1 &&
                        stage.float_low == -INFINITY && stage.float_high == INFINITY;
    return linear ? write_floats<Floats::kLinear>(strip) : write_floats<Floats::kGeneral>(strip);
  }
  if (Requantizer requantizer; stage.prepare(strip.sums, strip.first, requantizer)) {
    return requantizer.write_rows(requantizer, {strip.top(), strip.sums.stride},
                                  strip.destination(), strip.sums.rows);
  }
  for (size_t v = 0; v * kLanes < strip.width; ++v) write_integers(strip, v);
}

// The largest |value - zero_point| of an 8-bit type.
int64_t reach(Type type, int32_t zero_point) {
  const int32_t above_least = zero_point + sign_flip(type);
  return max(above_least, 255 - above_least);
}

int32_t bias_limit(const Fields& fields, const Stage& stage, size_t depth) {
  if (size_of(stage.output_type) > 1) return 0;
  const Type weights = fields.type("weights");
  const int32_t* zero_points = fields.array<int32_t>("weight_zero_point");
  int64_t weight_reach = 0;
  for (size_t n = 0; n < stage.columns; ++n) {
    const bool large =
        stage.rule == Rule::kFloat ? load<float>(stage.multiplier + n) >= 1 : stage.exponent[n] > 0;
    if (large) return 0;
    weight_reach = max(weight_reach, reach(weights, zero_points ? zero_points[n] : 0));
  }
  const int64_t input_reach = fields.has("row_zero_point")
                                  ? 255
                                  : reach(fields.type("input"), fields.integer("input_zero_point"));
  return max<int64_t>(kSmallSum - depth * input_reach * weight_reach, 0);
}

Form form_for(const Stage& stage) {
  if (stage.rule == Rule::kFloat) return Form::kFloat;
  const bool is_signed = stage.rule == Rule::kDouble && stage.low < stage.zero_point;
  for (size_t n = 0; n < stage.columns; ++n) {
    if (!QuickRescaler::can_fuse(stage.multiplier[n], stage.exponent[n])) {
      return is_signed ? Form::kSignedFixed : Form::kFixed;
    }
  }
  return is_signed ? Form::kSignedFused : Form::kFused;
}

}  // namespace

void Stage::finish(const Sums& sums) const {
  const bool changes_nothing = float_sums && !scale && !row_scale && !addend && !bias &&
                               float_low == -INFINITY && float_high == INFINITY;
  const size_t origin = sums.row * columns + sums.column;
  if (changes_nothing && sums.data == static_cast<uint8_t*>(output) + origin * 4) return;
  for (size_t first = 0; first < sums.columns; first += Requantizer::kColumns) {
    finish_strip({*this, sums, first, min(sums.columns - first, Requantizer::kColumns)});
  }
  complete(sums);
}

bool Stage::prepare(const Sums& sums, size_t first, Requantizer& requantizer) const {
  if (bias_limit <= 0) return false;
  const Strip strip{*this, sums, first, min(sums.columns - first, Requantizer::kColumns)};
  with_form(form, [&](auto known) { fill<known()>(requantizer, strip); });
  return !requantizer.may_wrap || rule == Rule::kFloat;
}

void Stage::apply_table(const Sums& sums) const {
  const auto [values, stride] = place(output, sums);
  const bool dense = sums.columns == stride;
  const size_t rows = dense ? 1 : sums.rows, count = dense ? sums.rows * columns : sums.columns;
  for (size_t r = 0; r < rows; ++r) look_up(table, values + r * stride, values + r * stride, count);
}

UnboundStage::UnboundStage(const Fields& fields, size_t depth) : output_(fields.operand("output")) {
  Stage& stage = stage_;
  stage.columns = fields.shape("output").back();
  stage.output_type = fields.type("output");
  stage.float_sums = fields.type("input") == Type::kFloat32;
  if (stage.output_type == Type::kFloat32 || stage.output_type == Type::kFloat16) {
    sum_bias_ = fields.operand("stage.sum_bias");
    row_scale_ = fields.operand("stage.row_scale");
    addend_ = fields.operand("stage.addend");
    bias_ = fields.operand("stage.bias");
    stage.scale = fields.array<float>("stage.scale");
    stage.beta = fields.real("stage.beta");
    stage.float_low = fields.real("stage.low");
    stage.float_high = fields.real("stage.high");
    return;
  }
  sum_bias_ = fields.operand("stage.bias");
  stage.zero_point = fields.integer("stage.zero_point");
  stage.low = fields.integer("stage.low");
  stage.high = fields.integer("stage.high");
  stage.table = fields.array<uint8_t>("stage.table");
  if (fields.has("stage.rescale")) {
    stage.rule = Rule(fields.integer("stage.rescale.rule"));
    stage.multiplier = fields.array<int32_t>("stage.rescale.multiplier");
    stage.exponent = fields.array<int32_t>("stage.rescale.exponent");
    stage.bias_limit = bias_limit(fields, stage, depth);
    stage.form = form_for(stage);
  }
  if (fields.has("stage.residual")) {
    residual_ = fields.operand("stage.residual.addend");
    stage.residual_is_a = fields.integer("stage.residual.addend_is_a");
    const Type own = stage.output_type, other = fields.type("stage.residual.addend");
    stage.residual_sum =
        QuantizedSum(fields, "stage.residual.sum", stage.residual_is_a ? other : own,
                     stage.residual_is_a ? own : other, own);
  }
}

Stage UnboundStage::bind(const Run& run) const {
  Stage stage = stage_;
  stage.output = run.at(output_);
  stage.sum_bias = run.at<int32_t>(sum_bias_);
  stage.residual = run.at(residual_);
  stage.row_scale = run.at<float>(row_scale_);
  stage.addend = run.at<float>(addend_);
  stage.bias = run.at<float>(bias_);
  return stage;
}

}  // namespace gemmserve::GEMMSERVE_LAYER
