#include <algorithm>

#include "capi/handles.hpp"

using namespace meshard;
using namespace meshard::capi;

namespace {

GroupOptions group_options(const meshard_group_options* options) {
  const meshard_group_options given = completed(options, MESHARD_GROUP_OPTIONS_INIT);
  GroupOptions chosen;
  if (given.name != nullptr) chosen.name = given.name;
  if (given.timeout != 0) chosen.timeout = std::chrono::duration<double>(given.timeout);
  return chosen;
}

}  // namespace

meshard_status meshard_context_make_group(const meshard_context* context, const int* ranks,
                                          size_t rank_count, const meshard_group_options* options,
                                          const meshard_group** group) {
  return guarded([&] {
    NEEDED(group);
    const std::span list = list_of(ranks, rank_count, "ranks");
    const Group made =
        NEEDED(context)->context->make_group({list.begin(), list.end()}, group_options(options));
    *group = context->groups->acquire(made);
  });
}

meshard_status meshard_group_split(const meshard_group* group, int color, int key,
                                   const meshard_group_options* options,
                                   const meshard_group** part) {
  return guarded([&] {
    NEEDED(part);
    const Group made = group_of(group).split(color, key, group_options(options));
    *part = group->table->acquire(made);
  });
}

meshard_status meshard_group_duplicate(const meshard_group* group,
                                       const meshard_group_options* options,
                                       const meshard_group** copy) {
  return guarded([&] {
    NEEDED(copy);
    const Group made = group_of(group).duplicate(group_options(options));
    *copy = group->table->acquire(made);
  });
}

void meshard_group_release(const meshard_group* group) { GroupHandles::release(group); }

meshard_status meshard_group_make_mpi_comm(const meshard_group* group, MPI_Comm* comm) {
  return guarded([&] {
    NEEDED(comm);
    *comm = group_of(group).make_mpi_comm();
  });
}

meshard_status meshard_group_connect(const meshard_group* group, meshard_dtype dtype,
                                     meshard_sum_order order) {
  return guarded([&] { group_of(group).connect(dtype_of(dtype), enum_of<SumOrder>(order)); });
}

meshard_status meshard_group_set_timeout(const meshard_group* group, double timeout) {
  return guarded([&] { group_of(group).set_timeout(std::chrono::duration<double>(timeout)); });
}

double meshard_group_timeout(const meshard_group* group) {
  return or_else(-1.0, [&] { return group_of(group).timeout().count(); });
}

const char* meshard_group_name(const meshard_group* group) {
  return or_else<const char*>(nullptr, [&] { return NEEDED(group)->name.c_str(); });
}

int meshard_group_rank(const meshard_group* group) {
  return or_else(-1, [&] { return group_of(group).rank(); });
}

int meshard_group_size(const meshard_group* group) {
  return or_else(-1, [&] { return group_of(group).size(); });
}

meshard_status meshard_group_ranks(const meshard_group* group, int* ranks) {
  return guarded([&] { std::ranges::copy(group_of(group).ranks(), NEEDED(ranks)); });
}
