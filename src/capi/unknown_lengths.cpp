// The calls that find out how much they receive.

#include "capi/call_options.hpp"
#include "capi/requests.hpp"

using namespace meshard;
using namespace meshard::capi;

meshard_status meshard_receive_counts(const meshard_group* group, const size_t* send_counts,
                                      size_t* received_counts) {
  return guarded([&](Caller caller) {
    NEEDED(received_counts);
    const Counts sent = GivenOptions(nullptr, 0).input_counts(group, send_counts);
    std::ranges::copy(group_of(group).receive_counts(sent, caller), received_counts);
  });
}

meshard_status meshard_all_to_all_v_up_to(const meshard_group* group, meshard_view input,
                                          meshard_view output, const size_t* input_counts,
                                          size_t* output_counts,
                                          const meshard_call_options* options) {
  return guarded([&](Caller caller) {
    NEEDED(output_counts);
    const GivenOptions given(options, GivenOptions::kInputCounts);
    given.refuse_stream();
    const View room = view_of(output);
    const auto take = [&](std::size_t records) {
      if (records > room.count() / given.record_size()) {
        detail::refuse("the other ranks' counts add up to {}, but the output has room for {}",
                       records, room.count() / given.record_size());
      }
      return room.slice(0, records * given.record_size());
    };
    std::ranges::copy(
        group_of(group).all_to_all_v(given.records(input), Resizable(take, given.record_size()),
                                     given.input_counts(group, input_counts), caller),
        output_counts);
  });
}

meshard_status meshard_recv_up_to(const meshard_group* group, meshard_view output, int from,
                                  const meshard_call_options* options, meshard_message_info* info) {
  return guarded([&](Caller caller) {
    NEEDED(info);
    const GivenOptions given(options, GivenOptions::kRecords | GivenOptions::kRecvTag);
    given.refuse_stream();
    *info = to_c(group_of(group).recv_up_to(given.records(output), given.from(from), caller));
  });
}

meshard_status meshard_irecv_up_to(const meshard_group* group, meshard_view output, int from,
                                   const meshard_call_options* options, meshard_message_info* info,
                                   meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    NEEDED(info);
    const GivenOptions given(options, GivenOptions::kRecords | GivenOptions::kRecvTag);
    const auto found = std::make_shared<MessageInfo>();
    Request started = group_of(group).irecv_up_to(given.records(output), given.from(from), *found,
                                                  given.plain(), caller);
    started.then([found, info](const Error* error) {
      if (error == nullptr) *info = to_c(*found);
    });
    return started;
  });
}

meshard_status meshard_probe(const meshard_group* group, int from, int tag,
                             meshard_message_info* info) {
  return guarded([&](Caller caller) {
    // Not in the assignment, whose right side would wait for a message first.
    NEEDED(info);
    *info = to_c(group_of(group).probe({from, tag}, caller));
  });
}

meshard_status meshard_try_probe(const meshard_group* group, int from, int tag,
                                 meshard_message_info* info) {
  return guarded([&](Caller caller) {
    NEEDED(info);
    *info = to_c(group_of(group).try_probe({from, tag}, caller).value_or(MessageInfo()));
  });
}
