// Files that are replaced, and directories that change, while a program holds their names.

#include <sys/wait.h>

#include <csignal>
#include <set>
#include <thread>

#include "tests/support/support.h"

namespace {

namespace fs = std::filesystem;

nn::Linear filled_with(double value, int64_t width = 4) {
  nn::Linear layer(width, width);
  for (const Tensor& p : layer->parameters()) p.data().fill_(value);
  return layer;
}

TEST(Paths, MeanWhatTheyDidWhenTheyWereGiven) {
  const TempFolder folder;
  const fs::path start = fs::current_path();
  const rig::detail::AtExit go_back([&] { fs::current_path(start); });
  for (const char* name : {"second", "first"}) {
    fs::create_directory(folder / name);
    fs::current_path(folder / name);
    rig::save(filled_with(name[0]), "model.safetensors");
  }
  auto net = filled_with(0);
  rig::Checkpoints checkpoints("run", net);
  checkpoints.save();
  const rig::CheckpointInfo listed = rig::list_checkpoints("run").at(0);
  const rig::TensorFile file("model.safetensors");
  rig::ModelPool pool({.device = torch::kCPU, .capacity_bytes = 1 << 20});
  // A pool closes the files of all but 64 models, and opens them again by name.
  std::vector<rig::ModelHandle<nn::LinearImpl>> handles;
  handles.reserve(70);
  for (int i = 0; i < 70; ++i) handles.push_back(pool.add(filled_with(0), "model.safetensors"));

  fs::current_path(folder / "second");
  checkpoints.save();
  EXPECT_EQ(rig::list_checkpoints(folder / "first/run").size(), 2);
  EXPECT_FALSE(fs::exists("run"));
  EXPECT_TRUE(fs::exists(listed.path));
  EXPECT_TRUE(fs::equivalent(file.path(), folder / "first/model.safetensors"));
  EXPECT_EQ(handles[0](torch::zeros(4))[0].item<float>(), 'f');
}

// As `cp -p` does, for files with one size and one time.
void copy_keeping_the_time(const fs::path& from, const fs::path& to) {
  const auto time = fs::last_write_time(to);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));  // A file's clock ticks slowly.
  std::ofstream(to, std::ios::binary) << std::ifstream(from, std::ios::binary).rdbuf();
  fs::last_write_time(to, time);
}

TEST(ReplacedFiles, APoolSeesACopyThatKeepsTheSizeAndTheTime) {
  const TempFolder folder;
  // The two files have their tensors in other places.
  const Tensor weight = torch::ones({4, 4});
  rig::save_tensors({{"weight", weight}, {"bias", torch::full({4}, 2.0)}}, folder / "model.pt");
  rig::save_tensors({{"bias", torch::full({4}, 3.0)}, {"weight", weight}}, folder / "new/model.pt");
  rig::ModelPool pool({.device = torch::kCPU, .capacity_bytes = 1 << 20});
  const auto handle = pool.add(filled_with(0), folder / "model.pt");
  EXPECT_EQ(handle(torch::zeros(4))[0].item<float>(), 2);
  ASSERT_EQ(fs::file_size(folder / "new/model.pt"), fs::file_size(folder / "model.pt"));
  copy_keeping_the_time(folder / "new/model.pt", folder / "model.pt");
  handle.evict();
  EXPECT_EQ(handle(torch::zeros(4))[0].item<float>(), 3);
}

TEST(ReplacedFiles, ShardsAreOfOneModelAtEveryMomentAndAfterAKill) {
  const TempFolder folder;
  nn::Sequential net;
  for (int i = 0; i < 4; ++i) net->push_back(filled_with(0));
  const auto save = [&](double value) {
    for (const Tensor& p : net->parameters()) p.data().fill_(value);
    rig::save(net, folder / "model.safetensors", {.max_shard_bytes = 100});
  };
  const auto expect_one_model = [&] {
    std::set<float> values;
    for (const auto& item : rig::load_tensors(folder / ""))
      values.insert(item->flatten()[0].item<float>());
    EXPECT_EQ(values.size(), 1);
  };
  save(0);
  for (int round = 0; round < 20; ++round) {
    const pid_t child = ::fork();
    for (int value = 1; child == 0; ++value) value < 200 ? save(value) : ::_exit(0);
    const auto end =
        std::chrono::steady_clock::now() + std::chrono::microseconds(9000 + (round * 1700));
    while (std::chrono::steady_clock::now() < end) EXPECT_NO_THROW(expect_one_model());
    ::kill(child, SIGKILL);
    ::waitpid(child, nullptr, 0);
    EXPECT_NO_THROW(expect_one_model());
  }
  save(0);
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder / "")) {
    if (!entry.path().filename().string().starts_with('.'))
      names.push_back(entry.path().filename());
  }
  EXPECT_THAT(names, AllOf(testing::SizeIs(5), testing::Each(testing::Not(HasSubstr("torchrig")))));
}

}  // namespace
