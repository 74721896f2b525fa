// Gemm and Conv: the choice of method, and the general method.
#include <optional>

#include "products/borders.h"
#include "products/depthwise.h"
#include "products/multiply.h"
#include "products/winograd.h"

namespace gemmserve::GEMMSERVE_LAYER {
namespace {

class Product final : public Step {
 public:
  // `matrices` are those of the input, or with a geometry its groups.
  Product(const Fields& fields, const Isa& isa, const char* name, const WeightShape& shape,
          Length matrices, std::optional<Geometry> geometry)
      : name_(name),
        geometry_(geometry),
        input_(fields.operand("input")),
        row_zero_points_(fields.operand("row_zero_point")),
        weights_(fields, "weights", isa, shape),
        weight_zero_points_(fields.array<int32_t>("weight_zero_point")),
        stage_(fields, shape.depth),
        input_type_(fields.type("input")),
        input_zero_point_(fields.integer("input_zero_point")),
        matrices_(matrices),
        outputs_(fields.live_size("output")),
        most_rows_(fields.size("output") / shape.columns /
                   (matrices.extent ? fields.shape("input")[0] : matrices.each)) {}

  void run(const Run& run) const override {
    const size_t matrices = run.live(matrices_), columns = weights_.packing().shape.columns;
    Rows rows{run.at(input_), input_type_, run.live(outputs_) / (columns * matrices), matrices,
              input_zero_point_};
    std::optional<Geometry> geometry;
    if (geometry_) rows.geometry = &geometry.emplace(geometry_->live(run));
    rows.zero_points = run.at<int32_t>(row_zero_points_);
    multiply(run, rows, {weights_, run}, weight_zero_points_, stage_.bind(run));
  }

  Ahead constants() const override { return weights_.constant_panels(); }

  std::string kernel() const override { return name_ + "_" + weights_.kernel(most_rows_).name; }

 private:
  std::string name_;
  std::optional<Geometry> geometry_;
  Operand input_, row_zero_points_;
  Weights weights_;
  const int32_t* weight_zero_points_;
  UnboundStage stage_;
  Type input_type_;
  int32_t input_zero_point_;
  Length matrices_, outputs_;
  size_t most_rows_;  // of a matrix
};

// Whether each patch is just the input's pixel in the same place.
bool is_pointwise(const Geometry& g) {
  const auto along = [&](int axis) {
    return g.window[axis] == 1 && g.strides[axis] == 1 && g.padding[axis] == 0 &&
           g.input[axis] == g.output[axis];
  };
  return along(0) && along(1);
}

// Patches are gathered along the width, so an image of one column is better seen as one line.
Geometry as_one_line(Geometry g) {
  if (g.input[1] > 1 || g.output[1] > 1 || g.window[1] > 1 || g.padding[1] > 0) return g;
  for (ptrdiff_t* axes : {g.input, g.output, g.window, g.strides, g.dilations, g.padding}) {
    std::swap(axes[0], axes[1]);
  }
  return g;
}

}  // namespace

Step* make_gemm(const Fields& fields, const Isa& isa) {
  const Shape input = fields.shape("input");
  const WeightShape shape{fields.type("weights"), fields.shape("weights")[0], input[2],
                          fields.shape("output")[2], fields.integer("transposed") != 0};
  // Matrices that all meet the same weights are one tall matrix.
  const Length matrices = shape.matrices == 1 ? Length{1} : fields.live_length("input", 0);
  return new Product(fields, isa, "gemm", shape, matrices, std::nullopt);
}

Step* make_conv(const Fields& fields, const Isa& isa) {
  const Geometry geometry(fields);
  const Shape weights = fields.shape("weights");
  const size_t groups = fields.integer("groups");
  if (groups > 1 && weights[3] == 1) return make_depthwise(fields, isa);
  if (Step* step = groups == 1 ? make_winograd(fields, isa) : nullptr) return step;
  if (Step* step = groups == 1 ? make_bordered(fields, isa) : nullptr) return step;
  const WeightShape shape{fields.type("weights"), groups, geometry.taps() * weights[3],
                          weights[0] / groups, true};
  const bool plain = groups == 1 && is_pointwise(geometry);
  return new Product(fields, isa, "conv", shape, {groups},
                     plain ? std::nullopt : std::optional(as_one_line(geometry)));
}

}  // namespace gemmserve::GEMMSERVE_LAYER
