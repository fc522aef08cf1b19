#include "torchrig/distributed/watch.h"

#include "torchrig/core/text.h"
#include "torchrig/distributed/sockets.h"

namespace torchrig::detail {

using namespace std::chrono_literals;

// No posts come back if the store is gone.
std::future<std::vector<Watch::Post>> Watch::exchange(const Post& own) const {
  return start_abandonable([store = store_, address = store_address_, info = info_, own] {
    // TCPStore prints a backtrace for each call that finds its server gone.
    if (!try_connect(address, info.port, std::chrono::seconds(30)).problem.empty())
      return std::vector<Post>();
    std::vector<Post> posts(info.size);
    try {
      store->set(concat("post/", info.rank), concat(own.number, ' ', own.text));
      for (int rank = 0; rank < info.size; ++rank) {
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

Watch::Wait::Wait(Watch& watch, const Call& call)
    : Waiter(call), watch_(watch), number_(++watch.calls_) {
  if (!watch.failure_.empty()) fail("The job has already failed: ", watch.failure_);
}

void Watch::Wait::look(std::chrono::milliseconds patience) {
  const int own = watch_.info_.rank;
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
  for (int rank = 0; rank < watch_.info_.size; ++rank) {
    const Post& post = posts[rank];
    if (post.number < 0) give_up(post.text);
    if (post.number == number_ && post.text != own_call) {
      give_up(describe_mismatch(own, own_call, rank, post.text));
    }
    if (post.number < number_) missing_.push_back(rank);
  }
}

std::string Watch::Wait::blame(const char* what_happened) const {
  const LaunchInfo& info = watch_.info_;
  if (!last_answer_ || *last_answer_ < last_look_) {
    return concat(info.launcher_hosts_store ? "the launcher's store" : "rank 0", " at ",
                  info.address,
                  " does not answer. It has ended or is stopped, or the link to it is cut.");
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
      "Rank ", watch_.info_.rank, " timed out after ",
      std::chrono::duration<double>(watch_.timeout_).count(), " s in ", call().describe(), ": ",
      blame(" did not arrive. Such a rank is stuck, stopped or cut off, ran out of batches early, "
            "or skipped backward(). If it is only slow, raise TORCHRIG_TIMEOUT or "
            "WorldOptions::timeout.")));
}

void Watch::Wait::connection_lost(const std::string& symptom) {
  // The living ranks post within a second. Whoever has not by then is the one that is gone.
  const auto until = Clock::now() + 2s;
  do {
    look(500ms);
    std::this_thread::sleep_for(watch_.store_is_gone_ ? 1s : 250ms);
  } while (Clock::now() < until && !watch_.store_is_gone_);
  Wait::give_up(
      concat("Rank ", watch_.info_.rank, " lost a connection in ", call().describe(), ": ",
             blame(" has died or left the job. It crashed, was killed, or ran out of batches "
                   "early: see its output."),
             " (", symptom.substr(0, 200), ')'));
}

void Watch::Wait::give_up(const std::string& message) {
  watch_.failure_ = message;
  if (!watch_.store_is_gone_ &&
      watch_.exchange({-1, message}).wait_for(500ms) == std::future_status::ready &&
      watch_.info_.rank == 0 && !watch_.info_.launcher_hosts_store) {
    // The others must read the cause before the store goes down with this rank.
    std::this_thread::sleep_for(1200ms);
  }
  fail(message);
}

}  // namespace torchrig::detail
