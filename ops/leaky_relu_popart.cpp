// LeakyRelu for real IPUs, as a PopART op. leaky_relu.cpp is the same op for the host.
//
// NOT YET COMPILED: it needs the Poplar SDK, which was not available. It is written for PopART in SDK 3.4.
#include <map>
#include <memory>
#include <vector>

#include <popart/opmanager.hpp>
#include <popart/opserialiser.hpp>
#include <popart/popx/opx.hpp>
#include <popart/popx/opxmanager.hpp>
#include <popops/ElementWise.hpp>

namespace {

namespace expr = popops::expr;

const popart::OperatorIdentifier kForwardId = {"custom.ops", "LeakyRelu", 1};
const popart::OperatorIdentifier kGradientId = {"custom.ops", "LeakyReluGrad", 1};

// What the op and its gradient share: `alpha`, and one output that is like input 0.
class OpWithAlpha : public popart::Op {
 public:
  OpWithAlpha(const popart::OperatorIdentifier& id, float alpha, const popart::Op::Settings& op_settings)
      : popart::Op(id, op_settings), alpha_(alpha) {}

  float alpha() const { return alpha_; }
  void setup() final { outInfo(0) = inInfo(0); }
  float getSubgraphValue() const final { return getLowSubgraphValue(); }

  void appendAttributes(popart::OpSerialiserBase& serialiser) const override {
    popart::Op::appendAttributes(serialiser);
    serialiser.appendAttribute("alpha", alpha_);
  }

  // Without this, PopART would merge ops that differ only in alpha.
  void appendOutlineAttributes(popart::OpSerialiserBase& serialiser) const override {
    popart::Op::appendOutlineAttributes(serialiser);
    serialiser.appendAttribute("alpha", alpha_);
  }

 private:
  float alpha_;
};

class LeakyReluGradOp : public OpWithAlpha {
 public:
  using OpWithAlpha::OpWithAlpha;

  std::unique_ptr<popart::Op> clone() const final { return std::make_unique<LeakyReluGradOp>(*this); }

  // Input 0 is the output's gradient, and input 1 the forward op's input.
  const std::vector<popart::GradInOutMapper>& gradInputInfo() const final {
    static const std::vector<popart::GradInOutMapper> inputs = {{0, 0, popart::GradOpInType::GradOut},
                                                                {1, 0, popart::GradOpInType::In}};
    return inputs;
  }

  const std::map<int, int>& gradOutToNonGradIn() const final {
    static const std::map<int, int> outputs = {{0, 0}};
    return outputs;
  }
};

class LeakyReluOp : public OpWithAlpha {
 public:
  using OpWithAlpha::OpWithAlpha;

  std::unique_ptr<popart::Op> clone() const final { return std::make_unique<LeakyReluOp>(*this); }

  std::vector<std::unique_ptr<popart::Op>> getGradOps() final {
    std::vector<std::unique_ptr<popart::Op>> gradients;
    gradients.push_back(std::make_unique<LeakyReluGradOp>(kGradientId, alpha(), settings));
    return gradients;
  }
};

class LeakyReluOpx : public popart::popx::Opx {
 public:
  LeakyReluOpx(popart::Op* op, popart::popx::Devicex* device) : popart::popx::Opx(op, device) {
    verifyOp<LeakyReluOp>(op, {kForwardId});
  }

  void grow(poplar::program::Sequence& program) const final {
    const float alpha = getOp<LeakyReluOp>().alpha();
    const auto negative = expr::Lt(expr::_1, expr::Const(0.0f));
    const auto leak = expr::Select(expr::Mul(expr::Const(alpha), expr::_1), expr::_1, negative);
    setOutTensor(0, popops::map(graph(), leak, {getInTensor(0)}, program, debugContext("LeakyRelu")));
  }
};

class LeakyReluGradOpx : public popart::popx::Opx {
 public:
  LeakyReluGradOpx(popart::Op* op, popart::popx::Devicex* device) : popart::popx::Opx(op, device) {
    verifyOp<LeakyReluGradOp>(op, {kGradientId});
  }

  void grow(poplar::program::Sequence& program) const final {
    const float alpha = getOp<LeakyReluGradOp>().alpha();
    const auto negative = expr::Lt(expr::_2, expr::Const(0.0f));
    const auto leak = expr::Select(expr::Mul(expr::Const(alpha), expr::_1), expr::_1, negative);
    const std::vector<poplar::Tensor> inputs = {getInTensor(0), getInTensor(1)};
    setOutTensor(0, popops::map(graph(), leak, inputs, program, debugContext("LeakyReluGrad")));
  }
};

std::unique_ptr<popart::Op> create(const popart::OpCreatorInfo& info) {
  const float alpha = info.attributes.getAttribute<popart::Attributes::Float>("alpha", 0.01f);
  return std::make_unique<LeakyReluOp>(info.opid, alpha, info.settings);
}

const popart::OpDefinition::DataTypes kTypes = {popart::DataType::FLOAT16, popart::DataType::FLOAT};
const popart::OpDefinition kDefinition({popart::OpDefinition::Inputs({{"input", kTypes}}),
                                        popart::OpDefinition::Outputs({{"output", kTypes}}),
                                        popart::OpDefinition::Attributes({{"alpha", {"*"}}})});

popart::OpCreator<LeakyReluOp> op_creator(popart::OpDefinitions({{kForwardId, kDefinition}}), create, true);
popart::popx::OpxCreator<LeakyReluOpx> forward_creator({kForwardId});
popart::popx::OpxCreator<LeakyReluGradOpx> gradient_creator({kGradientId});

}  // namespace
