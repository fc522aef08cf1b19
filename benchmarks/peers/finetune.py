"""The job of the fine-tuning examples in Accelerate, in order and in fp32 with dropout off."""

import argparse
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from accelerate import Accelerator, DistributedDataParallelKwargs
from published import import_without_torchvision
from tokenizers import Tokenizer
from torch.distributed.fsdp import fully_shard


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    for name in ("steps", "warmup", "batch-size", "accumulate", "context"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--fsdp2", action="store_true")
    args = parser.parse_args()

    if os.environ["WORLD_SIZE"] == "1":
        del os.environ["WORLD_SIZE"], os.environ["RANK"], os.environ["LOCAL_RANK"]
    transformers = import_without_torchvision("transformers")
    accelerator = Accelerator(
        cpu=True,
        gradient_accumulation_steps=args.accumulate,
        kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)],
    )
    config = transformers.AutoConfig.from_pretrained(args.model, use_cache=False)
    config.update({key: 0.0 for key in config.to_dict() if key.endswith("pdrop")})
    net = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, config=config, dtype=torch.float32
    ).train()
    if args.fsdp2:
        mesh = torch.distributed.init_device_mesh("cpu", (accelerator.num_processes,))
        for part in (*net.transformer.h, net):
            fully_shard(part, mesh=mesh)
    groups = [
        {
            "params": [p for p in net.parameters() if (p.dim() > 1) == (decay > 0)],
            "weight_decay": decay,
        }
        for decay in (0.1, 0.0)
    ]
    adamw = torch.optim.AdamW(groups, 5e-5, fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(adamw, args.warmup, args.steps)
    length = args.context + 1
    needed = args.steps * args.accumulate * args.batch_size * accelerator.num_processes
    ids = Tokenizer.from_file(f"{args.model}/tokenizer.json").encode(args.text.read_text()).ids
    rows = torch.tensor(ids[: needed * length]).view(needed, length)
    loader = accelerator.prepare(torch.utils.data.DataLoader(rows, args.batch_size))
    # Accelerate shards only on accelerators, and would wrap the model in DDP here.
    model, optimizer = (net, adamw) if args.fsdp2 else accelerator.prepare(net, adamw)
    if args.compile:
        model = torch.compile(model)

    losses = []
    for batch in loader:
        with accelerator.accumulate(model):
            loss = F.cross_entropy(
                model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten()
            )
            accelerator.backward(loss)
            losses.append(loss.detach())
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
                mean = accelerator.reduce(torch.stack(losses[-args.accumulate :]).mean(), "mean")
                step = len(losses) // args.accumulate
                accelerator.print(f"step {step} train/loss {mean.item():.6f}", flush=True)
    accelerator.end_training()


if __name__ == "__main__":
    main()
