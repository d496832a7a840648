/* Fits sharded weights to the mean of the ranks' targets, with FSDP and SGD.
 *
 *   mpirun -np 3 meshard-fit */

#include <meshard/meshard.h>
#include <stdio.h>

#define WEIGHTS 1000

/* MESHARD_HERE has errors name this line. The abort prints one message for all ranks. */
#define CHECK(call) (MESHARD_HERE(call) == MESHARD_OK ? (void)0 : meshard_abort(NULL, NULL))

typedef struct {
  const meshard_param* weights;
  float target;
  double loss;
} Problem;

static int backward(const meshard_pass* pass, void* user) {
  Problem* problem = user;
  meshard_view value;
  meshard_view grad;
  CHECK(meshard_pass_value(pass, problem->weights, &value));
  CHECK(meshard_pass_grad(pass, problem->weights, &grad));
  problem->loss = 0;
  for (size_t at = 0; at < value.count; ++at) {
    const float error = ((const float*)value.data)[at] - problem->target;
    ((float*)grad.data)[at] += error;
    problem->loss += (double)error * error / WEIGHTS;
  }
  return 0;
}

int main(int argc, char** argv) {
  meshard_context* context = NULL;
  meshard_mesh* mesh = NULL;
  const meshard_axis axis = {"dp", MESHARD_REST};
  CHECK(meshard_context_start(&argc, &argv, NULL, &context));
  CHECK(meshard_mesh_create(context, &axis, 1, NULL, &mesh));

  meshard_fsdp* model = NULL;
  const meshard_unit* layer = NULL;
  const int64_t shape[] = {WEIGHTS};
  Problem problem = {NULL, (float)meshard_context_rank(context), 0};
  CHECK(meshard_fsdp_create(mesh, NULL, &model));
  CHECK(meshard_fsdp_add_unit(model, "layer", NULL, &layer));
  CHECK(meshard_unit_add(layer, "weights", shape, 1, NULL, &problem.weights));
  CHECK(meshard_fsdp_build(model));
  CHECK(meshard_param_fill_normal(problem.weights, 1, 0, 1));

  meshard_optimizer* sgd = NULL;
  meshard_sgd_options options = MESHARD_SGD_OPTIONS_INIT;
  options.learning_rate = 0.5;
  CHECK(meshard_sgd_create(model, &options, &sgd));
  for (int step = 0; step < 30; ++step) {
    CHECK(meshard_unit_backward(layer, backward, &problem));
    CHECK(meshard_fsdp_finish_backward(model));
    CHECK(meshard_optimizer_step(sgd));
  }

  /* What is left is the variance of the targets. */
  const meshard_view loss = meshard_host_view(&problem.loss, 1, MESHARD_F64);
  CHECK(meshard_all_reduce(meshard_context_world(context), loss, loss, MESHARD_AVG, NULL));
  if (meshard_context_rank(context) == 0) printf("loss %.4f\n", problem.loss);

  meshard_optimizer_destroy(sgd);
  meshard_fsdp_destroy(model);
  meshard_mesh_destroy(mesh);
  CHECK(meshard_context_close(context));
  meshard_context_destroy(context);
  return 0;
}
