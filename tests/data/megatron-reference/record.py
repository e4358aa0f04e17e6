# ruff: noqa
"""Train a tiny model with Megatron-LM's own trainer, and keep what it saves. Needs a Hopper GPU, TE and megatron-core.

Usage: torchrun --nproc-per-node N record.py OUT_DIR FLAGS...   Several ranks share the one GPU, over gloo.
With the flags that `save_model` printed, it goes on from that checkpoint instead, and prints the remaining losses.
"""

import json
import os
import sys
from pathlib import Path

os.environ |= {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "LOCAL_RANK": "0"}
out, flags = Path(sys.argv[1]), sys.argv[2:]
BATCH, LENGTH, VOCAB = 4, 32, 120
COMMON = f"""--num-layers 2 --seq-length {LENGTH} --max-position-embeddings {LENGTH} --tokenizer-type NullTokenizer --vocab-size {VOCAB}
--make-vocab-size-divisible-by 64 --global-batch-size {BATCH} --train-iters 100 --lr 3e-3 --lr-decay-style constant --weight-decay 0.1
--adam-beta2 0.95 --clip-grad 1.0 --init-method-std 0.1 --attention-dropout 0 --hidden-dropout 0 --bf16 --eval-iters 0 --eval-interval 1000
--save checkpoint --save-interval 1000 --no-gradient-accumulation-fusion --no-masked-softmax-fusion --disable-jit-fuser""".split()
sys.argv = ["record.py", *COMMON, *flags]
out.mkdir(parents=True, exist_ok=True)
os.chdir(out)

import host_collectives
import torch

if int(os.environ["WORLD_SIZE"]) > 1:
    host_collectives.install()  # before Megatron binds the functions

import megatron.core
import transformer_engine
from megatron.core import mpu
from megatron.core.distributed import finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.core.utils import get_model_config
from megatron.training import global_vars, training
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.checkpointing import save_checkpoint
from megatron.training.initialize import initialize_megatron
from safetensors.torch import save_file

torch.cuda.set_device(0)
torch.distributed.init_process_group("gloo" if int(os.environ["WORLD_SIZE"]) > 1 else "nccl")
args = parse_and_validate_args()
run = pretrain_cfg_container_from_args(args, gpt_config_from_args(args))
global_vars.set_run_config(run)
initialize_megatron(training=True, skip_dependency_compilation=True)
groups = ProcessGroupCollection.use_mpu_process_groups()
model, optimizer, schedule = training.setup_model_and_optimizer(ModelType.encoder_or_decoder, cfg_container=run, pg_collection=groups)
config = get_model_config(model[0])
config.grad_scale_func, config.finalize_model_grads_func = optimizer.scale_loss, finalize_model_grads

draw = torch.Generator().manual_seed(0)
starts = torch.randint(VOCAB, (7, BATCH, 1), generator=draw)
tokens = ((starts + torch.arange(LENGTH + 1) * torch.randint(1, 3, starts.shape, generator=draw)) % VOCAB).cuda()
positions = torch.arange(LENGTH, device="cuda")[None]


def forward(batches, module):
    batch = next(batches)

    def loss_of(losses):
        total, count = losses.float().sum(), torch.tensor(losses.numel(), device="cuda", dtype=torch.int)
        return total, count, {"lm loss": torch.stack([total.detach(), count])}

    return module(batch[:, :-1], positions.expand(len(batch), -1), None, labels=batch[:, 1:].contiguous()), loss_of


def step(index):
    own = tokens[index].chunk(mpu.get_data_parallel_world_size())[mpu.get_data_parallel_rank()]
    batches = RerunDataIterator(iter(own.split(args.micro_batch_size)))
    model[0].train()
    result = training.train_step(forward, batches, model, optimizer, schedule, config, get_forward_backward_func(), iteration=index)
    return float(result[0]["lm loss"])


if args.load:
    iteration = global_vars.get_train_state().iteration
    print("went on from iteration", iteration, [step(index) for index in range(iteration, 7)])
    sys.exit()

with torch.no_grad():  # give norms and biases values that matter, the same on every rank
    for name, parameter in model[0].named_parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.sin(torch.arange(len(parameter), device="cuda") * (1 + len(name)))
optimizer.reload_model_params()

before = [step(index) for index in range(3)]
global_vars.get_train_state().iteration = 3
save_checkpoint(3, model, optimizer, schedule, 0, preprocess_common_state_dict_fn=training.preprocess_common_state_dict)
with torch.no_grad():
    fp8, config.fp8 = config.fp8, None
    logits = model[0].eval()(tokens[3, :, :-1], positions.expand(BATCH, -1), None, runtime_gather_output=True)
    config.fp8 = fp8
after = [step(index) for index in range(3, 7)]
if torch.distributed.get_rank() == 0:
    save_file({"tokens": tokens[3:].cpu().contiguous(), "plain/logits": logits.float().cpu().contiguous()}, "trace.safetensors")
    versions = {"megatron-core": megatron.core.__version__, "te": transformer_engine.__version__}
    about = {"flags": " ".join(sys.argv[1:]), "ranks": torch.distributed.get_world_size(), "losses_before": before, "losses_after": after}
    Path("case.json").write_text(json.dumps(versions | about, indent=1) + "\n")
    print("recorded", before, after)
