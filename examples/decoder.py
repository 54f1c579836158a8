"""A causal language model from Hugging Face: from its name to a library, against PyTorch.

    python examples/decoder.py distilbert/distilgpt2 -o decoder.so
    python examples/decoder.py HuggingFaceTB/SmolLM2-135M-Instruct --layers 2 --save decoder.pt2

One build serves every batch and length. It is for the GPU, or for llvm without one. The library
takes token ids, a mask and positions, and returns each token's logits. It has no KV cache.
"""

import argparse

import numpy as np
import torch
import tvm
from transformers import AutoModelForCausalLM
from tvm import relax
from tvm.relax.frontend.torch import from_exported_program

import tvm_passes


class Decoder(torch.nn.Module):
    """Takes the 4-D mask and the positions, since TVM cannot import the code that makes them."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, mask, position_ids):
        return self.model(
            input_ids, attention_mask=mask, position_ids=position_ids, use_cache=False
        ).logits


def mask_and_positions(present):
    """`present` is a tokenizer's attention mask: [batch, seq], with 0 for padding."""
    seq = present.shape[1]
    visible = torch.ones(seq, seq).tril().bool() & present.bool()[:, None, None, :]
    mask = torch.where(visible, 0.0, torch.finfo(torch.float32).min)  # [batch, 1, seq, seq]
    return mask, (present.cumsum(1) - 1).clamp(min=0)


def sentences(lengths, vocabulary):
    """Random token ids, padded on the left, and their attention mask."""
    present = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return torch.randint(vocabulary, present.shape), present


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("name", help="of a model on Hugging Face, or its folder")
parser.add_argument("-o", "--output", default="decoder.so", help="the library")
parser.add_argument("--layers", type=int, help="keep only the first layers, for a quick trial")
parser.add_argument("--save", metavar="FILE.pt2", help="also save the model for the commands")
args = parser.parse_args()

fewer = {"num_hidden_layers": args.layers} if args.layers else {}
model = AutoModelForCausalLM.from_pretrained(
    args.name, dtype=torch.float32, attn_implementation="eager", **fewer
).eval()
torch.manual_seed(0)

ids, present = sentences([5, 3], model.config.vocab_size)
batch = torch.export.Dim("batch")
seq = torch.export.Dim("seq", max=model.config.max_position_embeddings)
exported = torch.export.export(
    Decoder(model),
    (ids, *mask_and_positions(present)),
    dynamic_shapes=({0: batch, 1: seq}, {0: batch, 2: seq, 3: seq}, {0: batch, 1: seq}),
)
if args.save:
    torch.export.save(exported, args.save)

on_gpu = tvm.cuda().exist
device = tvm.cuda() if on_gpu else tvm.cpu()
target = tvm.target.Target.from_device(device) if on_gpu else tvm.target.Target("llvm")
with tvm_passes.pass_context(), target:
    executable = tvm.compile(from_exported_program(exported), target)
executable.export_library(args.output)

# From here on, TVM's runtime is enough. PyTorch's side makes its own mask and knows no padding.
vm = relax.VirtualMachine(tvm.runtime.load_module(args.output), device)
for lengths in [[1], [7, 4], [5, 13, 2]]:
    ids, present = sentences(lengths, model.config.vocab_size)
    inputs = [tvm.runtime.tensor(x.numpy(), device) for x in (ids, *mask_and_positions(present))]
    logits = vm["main"](*inputs)[0].numpy()
    worst = 0.0
    for row, length in enumerate(lengths):
        expected = model(ids[row : row + 1, -length:]).logits[0].detach().numpy()
        error = abs(logits[row, -length:] - expected).max() / abs(expected).max()
        np.testing.assert_array_less(error, 1e-4)
        worst = max(worst, error)
    print(f"{target.kind.name} {logits.shape}: within {worst:.1e} of the largest logit")
print(f"Wrote {args.output}")
