"""Generate text from a finished run, or from the newest checkpoint of one that is not.

python train/sample.py runs/NAME --prompt "The " --tokens 200
"""

from __future__ import annotations

from pathlib import Path

import codec
import torch
from train_gpt import GPT, Parser, Phase, UserError, leave, load_model, run_folder_of, weights_of


@torch.no_grad()
def next_token(model: GPT, phase: Phase, tokens: list[int], temperature: float, top_k: int) -> int:
    context = torch.tensor(tokens[-model.cfg.seq_len :])
    logits, ids = model.logits(context, phase)[-1].topk(min(top_k, model.vocab))
    if not temperature:
        return int(ids[0])
    return int(ids[torch.multinomial((logits / temperature).softmax(0), 1)])


def main() -> None:
    parser = Parser(description="Generate text from a run.")
    parser.add_argument("run", type=Path, help="a run folder, or a file of weights")
    parser.add_argument("--prompt", default="")
    parser.add_argument("--tokens", type=int, default=200, help="how many to generate")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 always takes the likeliest token")
    parser.add_argument("--top-k", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--check", action="store_true", help="only check that the weights load and are finite")
    args = parser.parse_args()
    if args.tokens < 1 or args.top_k < 1 or not args.temperature >= 0:
        raise UserError("--tokens and --top-k must be at least 1, and --temperature at least 0")
    device = torch.device("cuda" if torch.cuda.is_available() and not args.check else "cpu")
    model, phase, about = load_model(weights_of(args.run), device)
    if args.check:
        if not all(p.isfinite().all() for p in model.parameters()):
            raise UserError("the weights are not finite")
        print(sum(p.numel() for p in model.parameters()))
        return
    stored = run_folder_of(weights_of(args.run)) / "tokenizer.json"
    tokenizer = codec.load(about["tokenizer"], about["bos"], stored.read_bytes() if stored.exists() else None)
    encode, decode = tokenizer.encode, tokenizer.decode
    torch.manual_seed(args.seed)
    tokens = [about["bos"], *encode(args.prompt)]
    for _ in range(args.tokens):
        tokens.append(next_token(model, phase, tokens, args.temperature, args.top_k))
    text = decode([i for token in tokens[1:] for i in (encode("\n\n") if token == about["bos"] else [token])])
    print(codec.printable(text))


if __name__ == "__main__":
    try:
        main()
    except (UserError, codec.Unavailable) as error:
        leave(1, f"error: {error}")
