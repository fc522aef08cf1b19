// Answers the list of jobs in jobs=FILE into out=FILE. Each job names a tokenizer and its inputs.

#include <fstream>

#include <nlohmann/json.hpp>

#include "tests/scenario/scenario.h"

namespace {

nlohmann::json rows_as_json(const torch::Tensor& tensor) {
  nlohmann::json rows = nlohmann::json::array();
  for (const torch::Tensor& row : tensor.unbind())
    rows.push_back(std::vector(row.data_ptr<int64_t>(), row.data_ptr<int64_t>() + row.numel()));
  return rows;
}

rig::EncodeOptions options_in(const nlohmann::json& job) {
  rig::EncodeOptions options{.add_special_tokens = job.value("special", true),
                             .truncation = job.value("truncation", rig::Truncation::LongestFirst),
                             .truncate_left = job.value("left", false),
                             .pad_left = job.value("left", false)};
  if (job.contains("max_length")) options.max_length = job["max_length"];
  return options;
}

nlohmann::json answer_job(const rig::Tokenizer& tokenizer, const nlohmann::json& job) {
  const rig::EncodeOptions options = options_in(job);
  if (job.contains("batch") || job.contains("pairs")) {
    const rig::TokenBatch batch = job.contains("batch")
                                      ? tokenizer.encode_batch(job["batch"], options)
                                      : tokenizer.encode_pairs(job["pairs"], options);
    return {rows_as_json(batch.input_ids), rows_as_json(batch.attention_mask),
            rows_as_json(batch.token_type_ids)};
  }
  nlohmann::json all = nlohmann::json::array();
  for (const std::string text : job.value("encode", nlohmann::json()))
    all.push_back(tokenizer.encode(text, options));
  for (const std::vector<int64_t> ids : job.value("decode", nlohmann::json()))
    all.push_back(tokenizer.decode(ids, !options.add_special_tokens));
  return all;
}

}  // namespace

void tokenize(const Args& args) {
  std::map<std::string, rig::Tokenizer> tokenizers;
  nlohmann::json answers = nlohmann::json::array();
  for (const auto& job : nlohmann::json::parse(std::ifstream(args.text("jobs")))) {
    try {
      const std::string path = job["tokenizer"];
      answers.push_back(answer_job(tokenizers.try_emplace(path, path).first->second, job));
    } catch (const rig::Error& error) {
      answers.push_back(error.what());
    }
  }
  std::ofstream(args.text("out")) << answers;
}
