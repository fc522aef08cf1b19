#include "torchrig/comm/watch.h"

#include "torchrig/comm/sockets.h"
#include "torchrig/core/text.h"
#include "torchrig/core/threads.h"

namespace torchrig::detail {

using namespace std::chrono_literals;

// No posts come back if the store is gone.
std::future<std::vector<Watch::Post>> Watch::exchange(const Post& own) const {
  return start_abandonable([point = rendezvous_.point, own_rank = rendezvous_.rank,
                            size = std::ssize(rendezvous_.world_ranks), own] {
    if (size == 1) return std::vector{own};
    const StorePtr& store = point.store;
    // TCPStore prints a backtrace for each call that finds its server gone.
    if (!try_connect(point.address, point.port, std::chrono::seconds(30)).problem.empty())
      return std::vector<Post>();
    std::vector<Post> posts(size);
    try {
      store->set(concat("post/", own_rank), concat(own.number, ' ', own.text));
      for (int rank = 0; rank < size; ++rank) {
        if (!store->check({concat("post/", rank)})) continue;
        const std::string text = store->get_to_str(concat("post/", rank));
        posts[rank] = {std::stoll(text), text.substr(text.find(' ') + 1)};
      }
    } catch (const std::exception&) {
      posts.clear();
    }
    return posts;
  });
}

void Watch::require_health() const {
  const std::scoped_lock lock(failure_mutex_);
  if (!failure_.empty())
    fail_as(Error::Kind::Communication, "The job has already failed: ", failure_);
}

bool Watch::has_failed() const {
  const std::scoped_lock lock(failure_mutex_);
  return !failure_.empty();
}

std::unique_ptr<Watch> Watch::another(StorePtr store) const {
  RendezvousInfo rendezvous = rendezvous_;
  rendezvous.point.store = std::move(store);
  return std::make_unique<Watch>(std::move(rendezvous), timeout_);
}

void Watch::abandon(const std::string& cause) {
  if (has_failed()) return;
  const std::string message = concat("Rank ", own_world_rank(), " has failed: ", cause);
  note_failure(message);
  exchange({-1, message}).wait_for(500ms);
}

void Watch::note_failure(const std::string& message) {
  const std::scoped_lock lock(failure_mutex_);
  failure_ = message;
}

std::string Watch::timed_out_in(const Call& call) const {
  return concat("Rank ", own_world_rank(), " timed out after ",
                std::chrono::duration<double>(timeout_).count(), " s in ", call.describe(), ": ");
}

void Watch::wait_for_peer(const std::shared_future<at::Tensor>& message, const Call& call,
                          int peer) {
  const int other = rendezvous_.world_ranks[peer];
  std::string failure;
  try {
    if (message.wait_for(timeout_) == std::future_status::ready) {
      message.get();
      return;
    }
    failure = concat(timed_out_in(call), "rank ", other,
                     " did not make the matching call. send() returns only once the other rank "
                     "receives, so where both send first, use start_send().");
  } catch (const std::exception& error) {
    // A launcher blames whoever exits first, so that rank gets a head start.
    std::this_thread::sleep_for(1s);
    failure =
        concat("Rank ", own_world_rank(), " lost a connection in ", call.describe(), ": rank ",
               other, " has died, left the job, or never made the matching call. See its output. (",
               reason(error).substr(0, 200), ')');
  }
  note_failure(failure);
  fail_as(Error::Kind::Communication, failure);
}

Watch::Wait::Wait(Watch& watch, const Call& call, int64_t number)
    : Waiter(call), watch_(watch), number_(number) {
  watch.require_health();
}

void Watch::Wait::look(std::chrono::milliseconds patience) {
  const int own = watch_.rendezvous_.rank;
  const std::vector<int>& names = watch_.rendezvous_.world_ranks;
  const std::string own_call = call().describe();
  last_look_ = Clock::now();
  if (!watch_.posts_.valid()) watch_.posts_ = watch_.exchange({number_, own_call});
  if (watch_.posts_.wait_for(patience) != std::future_status::ready) return;
  const std::vector<Post> posts = watch_.posts_.get();
  if (posts.empty()) {
    watch_.store_is_gone_ = true;
    return;
  }
  if (posts[own].number != number_) return;  // The answer to an earlier call's question.
  last_answer_ = Clock::now();
  missing_.clear();
  for (int rank = 0; rank < std::ssize(names); ++rank) {
    const Post& post = posts[rank];
    if (post.number < 0) give_up(post.text);
    if (post.number == number_ && post.text != own_call) {
      give_up(describe_mismatch(names[own], own_call, names[rank], post.text));
    }
    if (post.number < number_) missing_.push_back(names[rank]);
  }
}

std::string Watch::Wait::blame(const char* what_happened) const {
  if (!last_answer_ || *last_answer_ < last_look_) {
    return watch_.rendezvous_.point.name +
           " does not answer. It has ended or is stopped, or the link to it is cut.";
  }
  if (missing_.empty()) {
    return "all ranks have arrived, so data does not get through: a link between hosts is cut, or "
           "a rank was stopped while it waited.";
  }
  return name_ranks(missing_) + what_happened;
}

void Watch::Wait::still_waiting() {
  const auto now = Clock::now();
  const auto interval = std::clamp<Clock::duration>(watch_.timeout_ / 4, 100ms, 1s);
  const bool timed_out = now - start_ >= watch_.timeout_;
  if (!watch_.store_is_gone_ && (timed_out || now - last_look_ >= interval))
    look(timed_out ? 1s : 100ms);
  if (!timed_out) return;
  give_up(concat(
      watch_.timed_out_in(call()),
      blame(" did not arrive. Such a rank is stuck, stopped or cut off, ran out of batches early, "
            "or skipped backward(). If it is only slow, raise TORCHRIG_TIMEOUT or "
            "WorldOptions::timeout.")));
}

void Watch::Wait::look_for_cause() {
  // The first answer may be to a question from before the failure.
  for (int i = 0; i < 2 && !watch_.store_is_gone_; ++i) look(500ms);
}

void Watch::Wait::connection_lost(const std::string& symptom) {
  // The living ranks post within a second. Whoever has not by then is the one that is gone.
  const auto until = Clock::now() + 2s;
  do {
    look(500ms);
    std::this_thread::sleep_for(watch_.store_is_gone_ ? 1s : 250ms);
  } while (Clock::now() < until && !watch_.store_is_gone_);
  Wait::give_up(
      concat("Rank ", watch_.own_world_rank(), " lost a connection in ", call().describe(), ": ",
             blame(" has died or left the job. It crashed, was killed, or ran out of batches "
                   "early: see its output."),
             " (", symptom.substr(0, 200), ')'));
}

void Watch::Wait::give_up(const std::string& message) {
  watch_.note_failure(message);
  if (!watch_.store_is_gone_ &&
      watch_.exchange({-1, message}).wait_for(500ms) == std::future_status::ready &&
      watch_.rendezvous_.point.is_served_here) {
    // The others must read the cause before the store goes down with this rank.
    std::this_thread::sleep_for(1200ms);
  }
  fail_as(Error::Kind::Communication, message);
}

}  // namespace torchrig::detail
