"""Score a model, as `python train eval` does. evaluation/request.py has the flags.

python train/eval_model.py --model runs/NAME --input-bin DATA --run-dir runs/NAME-eval
"""

from evaluation.run import main

if __name__ == "__main__":
    main()
