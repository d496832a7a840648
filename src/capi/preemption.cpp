#include "capi/handles.hpp"

using namespace meshard;
using namespace meshard::capi;

struct meshard_preemption {
  Preemption preemption;
};

meshard_status meshard_preemption_create(const meshard_group* group,
                                         meshard_preemption** preemption) {
  return guarded([&] {
    hand_out(preemption, "preemption",
             [&] { return meshard_preemption{Preemption(group_of(group))}; });
  });
}

void meshard_preemption_destroy(meshard_preemption* preemption) { delete preemption; }

meshard_status meshard_preemption_should_stop(meshard_preemption* preemption, int* stop,
                                              int* signal_number) {
  return guarded([&](Caller caller) {
    int& place = *NEEDED(stop);
    place = NEEDED(preemption)->preemption.should_stop(caller) ? 1 : 0;
    if (signal_number != nullptr) *signal_number = preemption->preemption.signal();
  });
}

meshard_status meshard_preemption_request_stop(meshard_preemption* preemption) {
  return guarded([&] { NEEDED(preemption)->preemption.request_stop(); });
}
