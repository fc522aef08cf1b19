"""Small configurations of published architectures, with inputs of two sizes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from programs import assert_like_python, call, do, export
from published import import_without_torchvision
from torch import nn
from torch.export import Dim

import torchrig

timm = import_without_torchvision("timm")
transformers = import_without_torchvision("transformers")

VOCABULARY = 99
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = SIZES | {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "use_cache": False}
TWO_STACKS = {
    "d_model": 32,
    "vocab_size": VOCABULARY,
    "use_cache": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
BART = TWO_STACKS | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}


@dataclass
class Architecture:
    build: Callable[[], nn.Module]
    # Makes the inputs by name, for the export (0) or for the comparison (1).
    inputs: Callable[[int], dict]
    # The dimensions that vary.
    dynamic: tuple[int, ...] = (0, 1)


def tokens(n, longer=0):
    return torch.randint(3, VOCABULARY, (2 + n, 7 + 4 * n + longer))


def masked_text(n):
    mask = torch.ones_like(tokens(n))
    mask[0, -2:] = 0
    return {"input_ids": tokens(n), "attention_mask": mask}


def labelled_text(n):
    return masked_text(n) | {"labels": tokens(n)}


def translation(n):
    return masked_text(n) | {"decoder_input_ids": tokens(n, longer=2)}


def hugging_face(name, inputs, dynamic=(0, 1), **config):
    def build():
        model_class = getattr(transformers, name)
        return model_class(model_class.config_class(**config))

    return Architecture(build, inputs, dynamic)


def vision(name, side=64, grows=32, **options):
    return Architecture(
        lambda: timm.create_model(name, num_classes=5, **options),
        lambda n: {"x": torch.randn(2 + n, 3, side + n * grows, side + n * grows)},
        (0, 2, 3) if grows else (0,),
    )


def pixels(n):
    return {"pixel_values": torch.randn(2 + n, 3, 32, 32)}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 8)
        self.lstm = nn.LSTM(8, 12, 2, batch_first=True, dropout=0.2, bidirectional=True)
        self.head = nn.Linear(24, 5)

    def forward(self, input_ids):
        states, last = self.lstm(self.embed(input_ids))
        return self.head(states), last


class Experts(nn.Module):
    """Each expert gets the tokens that were routed to it, so its sizes depend on the data."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 8)
        self.router = nn.Linear(8, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 8)) for _ in range(4)
        )

    def forward(self, input_ids):
        x = self.embed(input_ids).flatten(0, 1)
        weights, chosen = self.router(x).softmax(-1).topk(2)
        result = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == number)
            result.index_add_(0, rows, expert(x[rows]) * weights[rows, places, None])
        return result


IN_CI = {
    "ResNet": vision("resnet10t", zero_init_last=False),
    "ConvNeXt": vision("convnext_atto", depths=(1, 1, 2, 1), drop_path_rate=0.4),
    "ViT": hugging_face(
        "ViTForImageClassification",
        pixels,
        (0,),
        **SIZES,
        image_size=32,
        patch_size=8,
        hidden_dropout_prob=0.1,
    ),
    "BERT": hugging_face("BertForMaskedLM", labelled_text, **TEXT),
    "GPT-2": hugging_face("GPT2LMHeadModel", labelled_text, **TEXT, use_cache=False),
    "Llama": hugging_face("LlamaForCausalLM", labelled_text, **DECODER, attention_dropout=0.1),
    "T5": hugging_face(
        "T5ForConditionalGeneration",
        translation,
        **TWO_STACKS,
        d_kv=8,
        d_ff=48,
        num_layers=2,
        num_heads=4,
    ),
    "Whisper": hugging_face(
        "WhisperForConditionalGeneration",
        lambda n: {"input_features": torch.randn(2 + n, 8, 20), "decoder_input_ids": tokens(n)},
        **BART,
        num_mel_bins=8,
        max_source_positions=10,
    ),
    "LSTM": Architecture(Tagger, lambda n: {"input_ids": tokens(n)[:, :7]}, (0,)),
    "mixture of experts": Architecture(Experts, lambda n: {"input_ids": tokens(n)}),
}

OTHERS = {
    "ALBERT": hugging_face("AlbertModel", masked_text, **TEXT, embedding_size=16),
    "BART": hugging_face("BartForConditionalGeneration", translation, **BART),
    "BLOOM": hugging_face("BloomForCausalLM", labelled_text, **TEXT, use_cache=False),
    "CLIP text": hugging_face("CLIPTextModel", masked_text, **TEXT),
    "DeBERTa-v2": hugging_face("DebertaV2Model", masked_text, **TEXT),
    "DINOv2": hugging_face("Dinov2Model", pixels, (0,), **SIZES, image_size=32, patch_size=8),
    "DistilBERT": hugging_face("DistilBertModel", masked_text, **TEXT, hidden_dim=48),
    "ELECTRA": hugging_face("ElectraModel", masked_text, **TEXT, embedding_size=16),
    "Falcon": hugging_face("FalconForCausalLM", labelled_text, **TEXT, use_cache=False),
    "Gemma 2": hugging_face("Gemma2ForCausalLM", labelled_text, **DECODER, head_dim=8),
    "GPT-NeoX": hugging_face("GPTNeoXForCausalLM", labelled_text, **TEXT, use_cache=False),
    "Mamba": hugging_face(
        "MambaForCausalLM", lambda n: {"input_ids": tokens(n)[:, :7]}, (0,), **TEXT, use_cache=False
    ),
    "Mistral": hugging_face("MistralForCausalLM", labelled_text, **DECODER),
    "Mixtral": hugging_face(
        "MixtralForCausalLM",
        labelled_text,
        **DECODER,
        num_local_experts=4,
        experts_implementation="batched_mm",
    ),
    "ModernBERT": hugging_face(
        "ModernBertModel", masked_text, **TEXT, cls_token_id=1, sep_token_id=2
    ),
    "MPNet": hugging_face("MPNetModel", masked_text, **TEXT),
    "OPT": hugging_face(
        "OPTForCausalLM", labelled_text, **TEXT, ffn_dim=48, word_embed_proj_dim=32, use_cache=False
    ),
    "Phi-3": hugging_face("Phi3ForCausalLM", labelled_text, **DECODER),
    "Qwen3": hugging_face("Qwen3ForCausalLM", labelled_text, **DECODER, head_dim=8),
    "RoBERTa": hugging_face("RobertaModel", masked_text, **TEXT),
    "SegFormer": hugging_face(
        "SegformerModel", lambda n: {"pixel_values": torch.randn(2 + n, 3, 64, 64)}, (0,)
    ),
    "DeiT": vision(
        "deit_tiny_distilled_patch16_224", grows=0, img_size=64, depth=2, drop_path_rate=0.3
    ),
    "DenseNet": vision("densenet121", block_config=(2, 2, 2, 2)),
    "EfficientNet": vision("efficientnet_b0", drop_rate=0.2),
    "MLP-Mixer": vision("mixer_s32_224", grows=0, img_size=64),
    "MobileNetV3": vision("mobilenetv3_small_050"),
    "MobileViT": vision("mobilevit_xxs", side=128, grows=0),
    "NFNet": vision("test_nfnet"),
    "PoolFormer": vision("poolformer_s12"),
    "RegNet": vision("regnety_002"),
    "Swin": vision(
        "swin_tiny_patch4_window7_224", side=224, grows=0, depths=(2, 2, 2, 2), embed_dim=24
    ),
}


def export_architecture(architecture, path, training=True, decompose=False, ours=False):
    torch.manual_seed(0)
    model = architecture.build().train(training)
    inputs = architecture.inputs(0)
    shapes = {
        name: {d: Dim.AUTO for d in architecture.dynamic if d < value.dim()}
        for name, value in inputs.items()
    }
    if not ours:
        return model, export(model, path, kwargs=inputs, shapes=shapes, decompose=decompose)
    torchrig.export(model, path, (), shapes, kwargs=inputs)
    return model, path


def assert_matches(architecture, model, path, tolerance=1e-5, **options):
    """Two steps of training if it was exported so, and then inference, on inputs of new sizes."""
    steps = [call(**architecture.inputs(1)), do("sgd"), call(**architecture.inputs(0))]
    steps += [do("eval"), call(infer=True, **architecture.inputs(1))]
    assert_like_python(model, path, *steps, tolerance=tolerance, **options)
