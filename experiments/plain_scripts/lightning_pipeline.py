"""The same CNN in a pipeline over four IPUs, with an asynchronous loader."""

import argparse

import fashion
import poptorch
import pytorch_lightning as pl
from lightning_minimal import Classifier
from pytorch_lightning.strategies import IPUStrategy

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--micro-batch", type=int, default=16)
    parser.add_argument("--device-iterations", type=int, default=5)
    parser.add_argument("--samples", type=int)
    args = parser.parse_args()

    pl.seed_everything(1)
    model = Classifier()
    for ipu, part in enumerate([1, 3, 4], start=1):
        poptorch.BeginBlock(model.parts[part], ipu_id=ipu)

    training_options = poptorch.Options().deviceIterations(args.device_iterations)
    training_options.Training.gradientAccumulation(8)
    inference_options = poptorch.Options().deviceIterations(4)
    images = fashion.load("train", args.samples)
    training = poptorch.DataLoader(
        training_options, images, args.micro_batch, shuffle=True, mode=poptorch.DataLoaderMode.Async
    )
    print(f"Each epoch leaves out {len(images) % training.combinedBatchSize} of {len(images)} images")

    strategy = IPUStrategy(training_opts=training_options, inference_opts=inference_options, autoreport=True)
    trainer = pl.Trainer(
        accelerator="ipu",
        devices=1,
        strategy=strategy,
        max_epochs=args.epochs,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, training, poptorch.DataLoader(inference_options, fashion.load("val"), 50))
    print(f"Validation accuracy: {trainer.callback_metrics['accuracy']:.3f}")
