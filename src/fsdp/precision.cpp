#include "fsdp/precision.hpp"

#include "core/fail.hpp"
#include "core/views.hpp"

namespace meshard::detail {

void check_precision(const Precision& precision) {
  for (const auto& [role, dtype] :
       {std::pair{"gradient", precision.grad}, {"reduce", precision.reduce}}) {
    if (dtype && !is_trainable_dtype(*dtype))
      refuse("the {} dtype is {}, but must be f32, bf16 or f16", role, name_of(*dtype));
  }
  if (precision.stored) check_tensor_dtype(*precision.stored, "the stored shard");
  if (precision.param && !is_trainable_dtype(*precision.param) &&
      precision.param != DType::f8_e4m3 && precision.param != precision.stored) {
    refuse("the parameter dtype is {}, but must be f32, bf16 or f16, or f8_e4m3 to quantize",
           name_of(*precision.param));
  }
}

ResolvedPrecision resolve_precision(const Precision& of_param, const Precision& of_unit,
                                    const Precision& of_model) {
  const auto first = [&]<class T>(std::optional<T> Precision::* role, T otherwise) {
    return (of_param.*role)
        .value_or((of_unit.*role).value_or((of_model.*role).value_or(otherwise)));
  };
  ResolvedPrecision policy;
  policy.stored = first(&Precision::stored, DType::f32);
  if (!is_trainable_dtype(policy.stored)) {
    // What the unit or the model says is meant for their other parameters.
    if (of_param.param.value_or(policy.stored) != policy.stored || of_param.quantize == true) {
      refuse("it is stored in {}, which is gathered as it is; leave out `param` and `quantize`",
             name_of(policy.stored));
    }
    policy.param = policy.stored;
    return policy;
  }
  policy.param = first(&Precision::param, policy.stored);
  const bool reads_codes = policy.param == DType::f8_e4m3;
  if (!reads_codes && !is_trainable_dtype(policy.param)) policy.param = policy.stored;
  if (reads_codes && of_param.quantize == false) {
    refuse("it is not to be quantized, but its parameter dtype is f8_e4m3; give it another one");
  }
  policy.quantize = reads_codes || first(&Precision::quantize, false);
  policy.grad = first(&Precision::grad, reads_codes ? DType::bf16 : policy.param);
  policy.reduce = first(&Precision::reduce, DType::f32);
  return policy;
}

std::string describe(const ResolvedPrecision& policy) {
  return fmt::format("{} stored, {}{} in passes, {} gradients reduced into {}",
                     name_of(policy.stored), policy.quantize ? "quantized in gathers, " : "",
                     name_of(policy.param), name_of(policy.grad), name_of(policy.reduce));
}

}  // namespace meshard::detail
