#include "tests/support/support.h"

namespace {

TEST(Load, RoundTripsEveryFormatIntoOtherDtypesAndLayouts) {
  const TempFolder folder;
  // Above 4 MiB, so that conversion goes piece by piece.
  const nn::Conv2d source(400, 400, 3);
  torch::save(source, folder / "archive.pt");
  rig::write_pack(source, folder / "a.pack");
  rig::save(source, folder / "a.safetensors");
  rig::save(source, folder / "a.pt");
  for (const char* name : {"archive.pt", "a.pack", "a.safetensors", "a.pt"}) {
    const nn::Conv2d plain(400, 400, 3);
    rig::load(plain, folder / name);
    EXPECT_TRUE(same_state(plain, source)) << name;
    const nn::Conv2d other(400, 400, 3);
    rig::move_to(other, torch::kDouble);
    other->weight.set_data(other->weight.contiguous(torch::MemoryFormat::ChannelsLast));
    rig::load(other, folder / name);
    EXPECT_TRUE(same(other->weight, source->weight.to(torch::kDouble))) << name;
  }
}

TEST(Load, OneErrorListsAllFaultsAndChangesNothing) {
  const auto net = make_mlp(0);
  const rig::NamedTensors tensors{{"0.weight", torch::zeros({16, 8})},
                                  {"0.bais", torch::zeros(16)},
                                  {"2.weight", torch::zeros({3, 16})}};
  EXPECT_THAT(error_of([&] { rig::load_state_dict(net, tensors); }),
              AllOf(HasSubstr("\"2.weight\" has shape [3, 16], but the module's is [2, 16]"),
                    HasSubstr("\"0.bias\" is missing; the nearest is \"0.bais\""),
                    HasSubstr("\"2.bias\" is missing"), HasSubstr("\"0.bais\" is unexpected")));
  EXPECT_TRUE(same_state(net, make_mlp(0)));

  const auto report = rig::load_state_dict(net, tensors, {.strict = false});
  EXPECT_THAT(report.missing, ElementsAre("0.bias", "2.bias"));
  EXPECT_THAT(report.unexpected, ElementsAre("0.bais"));
  EXPECT_THAT(report.misshapen, ElementsAre("2.weight"));
  EXPECT_TRUE(same(net->parameters()[0], tensors["0.weight"]));

  rig::load_state_dict(net, tensors, {.skip = {"2"}, .rename = [](const std::string& n) {
                                        return n == "0.bais" ? "0.bias" : n;
                                      }});
  EXPECT_TRUE(same(net->parameters()[1], tensors["0.bais"]));
}

TEST(Load, ATieTakesAnyOneNameButNotTwoValues) {
  const TempFolder folder;
  const LanguageModel model;
  rig::tie(model, "head.weight", "embed.weight");
  rig::save_tensors({{"head.weight", torch::ones({10, 4})}}, folder / "one.pt");
  rig::load(model, folder / "one.pt");
  EXPECT_TRUE(same(model->embed->weight, torch::ones({10, 4})));
  rig::save(LanguageModel(), folder / "two.safetensors");
  EXPECT_THAT(error_of([&] { rig::load(model, folder / "two.safetensors"); }),
              HasSubstr("different values"));
  rig::save_tensors(
      {{"head.weight", torch::zeros({10, 4})}, {"embed.weight", torch::zeros({10, 4})}},
      folder / "equal.pt");
  rig::load(model, folder / "equal.pt");
  EXPECT_TRUE(same(model->head->weight, torch::zeros({10, 4})));
}

TEST(Load, TransposesOnTheWayInAndOut) {
  const TempFolder folder;
  rig::save(make_mlp(0), folder / "a.safetensors", {.transpose = {"*.weight"}});
  EXPECT_TRUE(same(rig::load_tensors(folder / "a.safetensors")["0.weight"],
                   make_mlp(0)->parameters()[0].t()));
  const auto net = make_mlp(1);
  rig::load(net, folder / "a.safetensors", {.transpose = {"*.weight"}});
  EXPECT_TRUE(same_state(net, make_mlp(0)));
}

TEST(Load, FillsAMetaModuleAndForgivesAMissingBatchCount) {
  const TempFolder folder;
  const nn::BatchNorm1d norm(3);
  auto tensors = rig::state_dict(norm);
  tensors.erase("num_batches_tracked");
  rig::save_tensors(tensors, folder / "a.pt");
  const nn::BatchNorm1d empty(3);
  rig::move_to(empty, torch::kMeta);
  rig::load(empty, folder / "a.pt");
  EXPECT_TRUE(same_state(empty, norm));
  EXPECT_TRUE(empty->weight.requires_grad());
}

TEST(Save, MayReplaceTheFileThatTensorsAreMappedFrom) {
  const TempFolder folder;
  rig::save_tensors({{"a", torch::ones(5000)}}, folder / "a.safetensors");
  const auto mapped = rig::load_tensors(folder / "a.safetensors");
  rig::save_tensors({{"a", mapped["a"] * 2}}, folder / "a.safetensors");
  EXPECT_TRUE(same(mapped["a"], torch::ones(5000)));
  EXPECT_THAT(error_of([&] { rig::save_tensors(mapped, folder / "a.npz"); }),
              HasSubstr(".safetensors"));
}

}  // namespace
