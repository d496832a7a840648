// A mixture of four experts. Each token goes to the rank that has its expert, and comes back.
//   mpirun -np 4 meshard-experts dp=2,ep=2

#include <meshard/meshard.hpp>

#include <algorithm>
#include <cstdio>
#include <vector>

#include "toy.hpp"

namespace ms = meshard;

namespace {

constexpr int kExperts = 4;
constexpr int kTokens = 96;

struct Token {
  Vector x{};
  int expert = 0;
  std::array<float, kExperts> chances{};
};

/// The router's softmax chooses the expert, and its chance then weights that expert's output.
void route(std::span<const float> router, Token& token) {
  float sum = 0;
  for (std::size_t expert = 0; expert < kExperts; ++expert)
    sum += token.chances[expert] = std::exp(dot(router.subspan(expert * kWidth), token.x));
  for (float& chance : token.chances) chance /= sum;
  token.expert = static_cast<int>(std::ranges::max_element(token.chances) - token.chances.begin());
}

void route_backward(const Token& token, float d_gate, std::span<float> d_router) {
  for (int index = 0; index < kExperts * kWidth; ++index) {
    const int expert = index / kWidth;
    const float slope = (expert == token.expert ? 1.0F : 0.0F) - token.chances[expert];
    d_router[index] += d_gate * token.chances[token.expert] * slope * token.x[index % kWidth];
  }
}

class Mixture {
 public:
  // The router is sharded over all ranks. The experts are divided along "ep", and each rank's are
  // sharded along "dp".
  Mixture(ms::Fsdp& model, const ms::Mesh& mesh)
      : ep_(mesh.group("ep")),
        dense_(model.add_unit("dense")),
        router_(dense_.add("router", {kExperts, kWidth})),
        sparse_(model.add_unit("sparse", {.shard = {"dp"}})),
        experts_(sparse_.add("experts", {kExperts, kWidth, kWidth}, {.split = {{"ep"}, {}, {}}})) {}

  /// Returns the sum of this rank's losses.
  double forward_and_backward(std::vector<Token> tokens) {
    dense_.forward([&](const ms::Pass& pass) {
      for (Token& token : tokens) route(pass.value(router_).as<float>(), token);
    });
    std::ranges::sort(tokens, {}, &Token::expert);
    std::vector<std::size_t> sent(ep_.size());
    for (const Token& token : tokens) ++sent[token.expert * ep_.size() / kExperts];
    std::vector<Token> guests;
    const std::vector<std::size_t> received = ep_.all_to_all_v(tokens, ms::resizing(guests), sent);

    // Every rank runs the passes, even if no token has chosen its experts.
    std::vector<Vector> of_guests(guests.size());
    sparse_.forward([&](const ms::Pass& pass) {
      for (std::size_t index = 0; index < guests.size(); ++index)
        of_guests[index] =
            times(matrix_of(guests[index], pass.value(experts_).as<float>()), guests[index].x);
    });
    std::vector<Vector> outputs(tokens.size());
    ep_.all_to_all_v(of_guests, outputs, received, sent);

    double loss = 0;
    std::vector<float> d_gates;
    for (std::size_t index = 0; index < tokens.size(); ++index) {
      const float gate = tokens[index].chances[tokens[index].expert];
      Vector y = outputs[index];
      for (float& value : y) value *= gate;
      const Vector d_y = compare(y, tokens[index].x, loss);
      d_gates.push_back(dot(d_y, outputs[index]));
      std::ranges::transform(d_y, outputs[index].begin(),
                             [&](float slope) { return slope * gate; });
    }

    // The outputs' gradients take the same way as the tokens.
    ep_.all_to_all_v(outputs, of_guests, sent, received);
    sparse_.backward([&](const ms::Pass& pass) {
      for (std::size_t index = 0; index < guests.size(); ++index) {
        const Token& guest = guests[index];
        times_backward(matrix_of(guest, pass.value(experts_).as<float>()), guest.x,
                       of_guests[index], matrix_of(guest, pass.grad(experts_).as<float>()));
      }
    });
    dense_.backward([&](const ms::Pass& pass) {
      for (std::size_t index = 0; index < tokens.size(); ++index)
        route_backward(tokens[index], d_gates[index], pass.grad(router_).as<float>());
    });
    return loss;
  }

 private:
  /// A pass sees only this rank's experts, the first of which has the number in `box`.
  template <class Float>
  [[nodiscard]] std::span<Float> matrix_of(const Token& token, std::span<Float> own_experts) const {
    return own_experts.subspan((token.expert - experts_.box().offset[0]) * kWidth * kWidth);
  }

  ms::Group ep_;
  ms::Unit dense_;
  ms::Param router_;
  ms::Unit sparse_;
  ms::Param experts_;
};

void train(const ms::Context& context, const char* axes) {
  const ms::Mesh mesh(context, ms::parse_axes(axes));
  if (kExperts % mesh.size("ep") != 0) throw std::invalid_argument("ep must be 1, 2 or 4");
  ms::Fsdp model(mesh, {.shard = {"dp", "ep"}});
  Mixture mixture(model, mesh);
  model.build();
  // The ranks add up their tokens' gradients, so this makes the mean.
  model.set_grad_divisor(kTokens);
  for (const ms::Param& param : model.params()) param.fill_normal(1, 0, 0.3);
  ms::AdamW adamw(model, {.learning_rate = 0.05});

  std::vector<Token> tokens;
  for (int number = context.rank(); number < kTokens; number += context.size())
    tokens.push_back({sample(number)});
  for (int step = 1; step <= 30; ++step) {
    double loss = mixture.forward_and_backward(tokens) / kTokens;
    model.finish_backward();
    adamw.step();
    context.world().all_reduce({&loss, 1}, {&loss, 1});
    if (context.rank() == 0 && step % 10 == 0) std::printf("step %d loss %.4f\n", step, loss);
  }
}

}  // namespace

int main(int argc, char** argv) {
  return ms::run(argc, argv,
                 [&](ms::Context& context) { train(context, argc > 1 ? argv[1] : "dp,ep=1"); });
}
