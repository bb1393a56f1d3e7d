"""ResNet-18 as fastai's vision tutorial trains it: fastai_recipe.py POLICY [fine_tune]

Reads the job from standard input. Prints each epoch's seconds and the last accuracy. With
`fine_tune` that is `fine_tune(2)`, evaluation on the test images. Otherwise no layer is frozen.
"""

import json
import sys
import time

from fastai.vision import all as fastai


class EpochTimer(fastai.Callback):
    def __init__(self):
        self.seconds = []

    def before_epoch(self):
        self.start_time = time.perf_counter()

    def after_epoch(self):
        self.seconds.append(time.perf_counter() - self.start_time)


if __name__ == "__main__":
    job, is_fine_tune = json.load(sys.stdin), "fine_tune" in sys.argv
    fastai.set_seed(job["seed"])
    train, evaluation = job["images"]["train"], job["images"]["test" if is_fine_tune else "val"]
    block = fastai.DataBlock(
        (fastai.ImageBlock, fastai.CategoryBlock),
        getters=[fastai.ItemGetter(0), fastai.ItemGetter(1)],
        splitter=fastai.IndexSplitter(range(len(train), len(train) + len(evaluation))),
        item_tfms=fastai.Resize(job["data"]["size"]),
    )
    loaders = block.dataloaders(
        train + evaluation, bs=job["data"]["batch_size"], device=job["trainer"]["accelerator"]
    )
    learner = fastai.vision_learner(
        loaders, job["model"]["backbone"], metrics=fastai.accuracy, cbs=[timer := EpochTimer()]
    )
    if sys.argv[1] == "mixed_bfloat16":
        learner.to_bf16()
    with learner.no_bar():
        if is_fine_tune:
            learner.fine_tune(2)
        else:
            learner.unfreeze()
            learner.fit_one_cycle(job["trainer"]["max_epochs"], slice(1e-5, 1e-3))
    print(json.dumps([timer.seconds, learner.recorder.values[-1][-1]]))
