"""stayline.transformers.Trainer against the Trainer's own run with the same global batch."""

import collections
import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import datasets
import pytest
import torch
import transformers
from torch.utils import tensorboard  # noqa: F401
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    GPT2Config,
    GPT2LMHeadModel,
    TrainingArguments,
)

import stayline.transformers
from fleet import Fault, scalars_in
from stayline._trainers._replicas import run_folder
from support import assert_identical, assert_near, weights

BATCH, REPLICAS, WORDS = 2, 3, 11


def texts(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 12, [count], generator=generator).tolist()
    rows = [
        torch.randint(WORDS, [length], generator=generator).sort()[0].tolist() for length in lengths
    ]
    return datasets.Dataset.from_dict({"input_ids": rows})


def pad(rows):
    tokens = [torch.tensor(row["input_ids"]) for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def exact_loss(logits, labels, vocab_size, num_items_in_batch=None, **_):
    """The model's own is in float32."""
    total = torch.nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum"
    )
    return total / (num_items_in_batch or labels[:, 1:].ne(-100).sum())


def accuracy(prediction):
    predicted, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
    return {"accuracy": (predicted == labels)[labels != -100].mean(), "rows": len(labels)}


class Director(transformers.TrainerCallback):
    def __init__(self, replica):
        self.replica = lambda: replica
        self.steps_begun = 0

    def at(self, point, state):
        self.replica().at(point, state.global_step, state.is_world_process_zero)

    def on_train_begin(self, args, state, control, **_):
        self.replica().assemble()

    def on_step_begin(self, args, state, control, **_):
        self.steps_begun += 1

    def on_optimizer_step(self, args, state, control, **_):
        self.at("update", state)

    def on_step_end(self, args, state, control, **_):
        self.replica().admit(state.global_step)

    def on_epoch_end(self, args, state, control, **_):
        self.at("epoch_end", state)


def train(
    replica,
    stream=False,
    knows_tokens=True,
    patience=None,
    resume=None,
    trainer=None,
    own=False,
    baseline=False,
    samples_by=None,
    **options,
):
    director = Director(replica)

    class Trainer(transformers.Trainer if replica.is_oracle else stayline.transformers.Trainer):
        def compute_loss(self, model, *args, **kwargs):
            director.at("forward" if model.training else "evaluation", self.state)
            loss = super().compute_loss(model, *args, **kwargs)
            if own and model.training:
                self.log({"own_loss": loss.item()})
            return loss

        def get_train_dataloader(self):
            if not own:
                return super().get_train_dataloader()
            return DataLoader(self.train_dataset, self._train_batch_size, True, collate_fn=pad)

        def get_eval_dataloader(self, *args):
            if not own:
                return super().get_eval_dataloader(*args)
            return DataLoader(self.eval_dataset, 3, collate_fn=pad)

        def _run_epoch(self, *args, start_time, **kwargs):
            """A replica's first life seems to have begun an hour ago."""
            super()._run_epoch(*args, start_time=start_time - 3600 * (not replica.life), **kwargs)

        def _save_optimizer_and_scheduler(self, output_dir):
            director.at("save", self.state)
            super()._save_optimizer_and_scheduler(output_dir)

    torch.set_default_dtype(torch.float64)
    torch.manual_seed(replica.index + 10 * replica.life)
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    ids = {"bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(
        GPT2Config(
            vocab_size=WORDS, n_positions=16, n_embd=8, n_layer=1, n_head=2, **no_dropout, **ids
        )
    )
    model.loss_function, model.loss_type = exact_loss, "ForCausalLM"
    model.accepts_loss_kwargs = knows_tokens
    options = {
        "num_train_epochs": 3,
        "learning_rate": 0.02,
        "warmup_steps": 0.2,
        "logging_steps": 2,
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "save_total_limit": 2,
        "load_best_model_at_end": True,
        "include_num_input_tokens_seen": "all" if options.pop("count_tokens", False) else "no",
        "report_to": "tensorboard",
        "per_device_train_batch_size": BATCH * (REPLICAS if replica.is_oracle else 1),
        "per_device_eval_batch_size": 3,
        "use_cpu": True,
        "optim": "adamw_torch",
    } | options
    data = texts(40, 1)
    early = [transformers.EarlyStoppingCallback(patience, 0.1)] if patience else []
    trainer = Trainer(
        model,
        TrainingArguments("out", **options),
        pad,
        data.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=8) if stream else data,
        texts(14, 2).to_iterable_dataset() if stream else texts(14, 2),
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        callbacks=[director, *early],
        **{} if replica.is_oracle else trainer or {},
    )
    if samples_by:
        trainer.add_callback(samples_by(lambda: trainer))
    if baseline:
        trainer.evaluate()
    output = trainer.train(resume)
    trainer.save_model("final")
    GPT2LMHeadModel.from_pretrained("final")
    trainer.evaluate()
    state = trainer.state
    return {
        "weights": weights(model),
        "counters": (state.global_step, state.best_model_checkpoint, director.steps_begun),
        "history": [without_times(entry) for entry in state.log_history],
        "loss": output.training_loss,
        "seconds": output.metrics["train_runtime"],
    }


def without_times(entry):
    """How many operations there are depends on the padding."""
    varying = ("runtime", "per_second", "total_flos", "preparation_time")
    return {key: value for key, value in entry.items() if not key.endswith(varying)}


def compare(fleet, *faults, oracle=None, sharded=False, **arguments):
    oracle = fleet.oracle(train, **arguments | (oracle or {}))
    run = (fleet.run_sharded if sharded else fleet.run)(train, *faults, **arguments)
    assert_identical([result["weights"] for result in run.results] * 2)
    for result in run.results:
        assert_near(result["weights"], oracle["weights"], 1e-7)
        assert result["counters"] == oracle["counters"]
        assert result["seconds"] > 3600
        assert result["history"] == [pytest.approx(e, abs=1e-7) for e in oracle["history"]]
    ours, theirs = fleet.folder / "job", fleet.folder / "oracle"
    assert files_in(ours) == files_in(theirs)
    assert [entry[:2] for entry in scalars_in(ours)] == [e[:2] for e in scalars_in(theirs)]
    assert len(list(ours.glob("out/runs/*"))) == 1
    assert_near(weights(GPT2LMHeadModel.from_pretrained(ours / "final")), oracle["weights"], 1e-7)
    assert len([step for step in run.steps_of("heal") if step]) >= sum(
        bool(f.back_at) for f in faults
    )
    return run


def files_in(folder):
    files = (path.relative_to(folder) for path in (folder / "out").rglob("*"))
    return sorted(path for path in files if "runs" not in path.parts)


class BarWatcher(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_begin(self, args, state, control, **_):
        for bar in tqdm._instances:
            if bar.total == state.max_steps:
                self.seen.append((state.global_step, bar.n, bar.initial))


def train_with_a_bar(_, steps):
    model = GPT2LMHeadModel(GPT2Config(vocab_size=WORDS, n_embd=8, n_layer=1, n_head=2))
    options = {"use_cpu": True, "disable_tqdm": False, "save_strategy": "no", "report_to": "none"}
    arguments = TrainingArguments("out", max_steps=steps, **options)
    watcher = BarWatcher()
    stayline.transformers.Trainer(model, arguments, pad, texts(40, 1), callbacks=[watcher]).train()
    return watcher.seen


def test_the_bar_of_a_resumed_job_begins_at_its_step(fleet, monkeypatch):
    """It runs by itself, with no lighthouse."""
    monkeypatch.setenv("STAYLINE_CHECKPOINT_DIR", str(fleet.folder / "saved"))
    assert fleet.oracle(train_with_a_bar, steps=3)[-1] == (2, 2, 0)
    assert fleet.oracle(train_with_a_bar, steps=5)[-1] == (4, 4, 3)


def test_an_undisturbed_job_is_one_process_and_retries_nothing(fleet):
    run = compare(fleet)
    assert not run.steps_of("abort")
    assert "whole validation" not in fleet.output()


@pytest.mark.parametrize(
    "faults",
    [
        [Fault("forward", 2, leader=False, back_at=4), Fault("update", 9, True, back_at=12)],
        [Fault("evaluation", 7, leader=True, back_at=9), Fault("save", 14, back_at=16)],
        [Fault("forward", 0, leader=True, back_at=20), Fault("save", 21)],
    ],
    ids=["in a step and its update", "evaluating and saving", "first and last"],
)
def test_kills_leave_no_trace(fleet, faults):
    compare(fleet, *faults)


@pytest.mark.parametrize(
    "arguments",
    [
        {"gradient_accumulation_steps": 2, "dataloader_drop_last": True},
        {
            "knows_tokens": False,
            "train_sampling_strategy": "sequential",
            "dataloader_num_workers": 1,
            "dataloader_multiprocessing_context": "fork",
        },
        {
            "stream": True,
            "max_steps": 16,
            "eval_strategy": "steps",
            "save_strategy": "steps",
            "save_steps": 4,
        },
        {
            "trainer": {"global_batch": 6, "elastic": True},
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "metric_for_best_model": "loss",
        },
        {"own": True},
    ],
    ids=["accumulation", "a model's own mean", "stream", "elastic and plateau", "own loaders, log"],
)
def test_token_weighted_losses(fleet, arguments):
    compare(fleet, Fault("forward", 2, leader=True, back_at=9), **arguments)


def make_classifier():
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return BertForSequenceClassification(
        BertConfig(vocab_size=WORDS, intermediate_size=8, **sizes, **no_dropout)
    )


def classify(replica):
    model = make_classifier()
    rows = [{"input_ids": row, "labels": row[0] % 2} for row in torch.randint(WORDS, [36, 5])]
    arguments = TrainingArguments(
        per_device_train_batch_size=BATCH * (REPLICAS if replica.is_oracle else 1),
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,
        use_cpu=True,
    )
    kind = transformers.Trainer if replica.is_oracle else stayline.transformers.Trainer
    trainer = kind(model, arguments, train_dataset=rows, callbacks=[Director(replica)])
    return {"loss": trainer.train().training_loss, "weights": weights(model)}


def test_a_loss_that_ignores_the_number_of_labels_is_accumulated_as_the_trainer_does(fleet):
    oracle = fleet.oracle(classify)
    for result in fleet.run(classify, Fault("update", 2, back_at=4)).results:
        assert_near(result, oracle, 1e-7)


class SamplesOnRankZero(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def predict(self):
        return self.trainer().predict(texts(5, 3)).predictions

    def on_evaluate(self, args, state, control, **_):
        if state.is_world_process_zero:
            torch.save(self.predict(), f"samples-{state.global_step}")


class SamplesBetweenSteps(SamplesOnRankZero):
    """The others have begun a training step then, or the Trainer's own evaluation."""

    on_step_end = SamplesOnRankZero.on_evaluate


class EvaluatesOnRankZero(SamplesOnRankZero):
    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            self.trainer().evaluate()


class SamplesInAReporter(SamplesOnRankZero, transformers.integrations.DVCLiveCallback):
    """As Weights & Biases' guide has it, by a subclass of its callback."""

    on_init_end = on_train_begin = on_train_end = on_save = on_log = lambda *_, **__: None

    def on_evaluate(self, args, state, control, **_):
        samples = self.predict()
        if state.is_world_process_zero:
            torch.save(samples, f"samples-{state.global_step}")


@pytest.mark.parametrize("callback", [SamplesOnRankZero, SamplesBetweenSteps, SamplesInAReporter])
def test_the_leader_can_predict_by_itself(fleet, callback):
    compare(fleet, Fault("forward", 8, leader=True, back_at=10), samples_by=callback)
    for step in (7, 14, 21):
        ours, theirs = (fleet.folder / side / f"samples-{step}" for side in ("job", "oracle"))
        assert (
            torch.load(ours, weights_only=False) == torch.load(theirs, weights_only=False)
        ).all()


def test_an_evaluation_on_the_leader_alone_is_refused(fleet):
    assert fleet.run(train, count=2, fails=True, samples_by=EvaluatesOnRankZero).statuses[0] == 1
    assert "call it on all replicas, or call predict" in fleet.output()


def test_shards_through_the_loss_of_the_leader(fleet):
    fault, trainer = Fault("forward", 9, leader=True), {"global_batch": BATCH * REPLICAS}
    compare(fleet, fault, sharded=True, trainer=trainer, num_train_epochs=2)


def test_early_stopping_outlives_all_first_replicas(fleet):
    faults = [Fault("update", step, leader=True, back_at=step + 2) for step in (3, 9, 15)]
    run = compare(fleet, *faults, patience=2, num_train_epochs=20)
    assert 21 <= run.results[0]["counters"][0] < 140


def test_a_log_that_an_evaluation_has_begun_stays_one(fleet):
    fleet.run(train, Fault("forward", 3, leader=True), count=2, baseline=True, num_train_epochs=1)
    [folder] = {path.parent for path in (fleet.folder / "job").rglob("*tfevents*")}
    assert [step for step, tag, _ in scalars_in(folder) if tag == "train/loss"] == [2, 4, 6, 8, 10]


def test_length_grouped_batches_and_token_counts_do_not_depend_on_kills(fleet):
    arguments = {"train_sampling_strategy": "group_by_length", "count_tokens": True}
    [calm, *_] = fleet.run(train, **arguments).results
    run = fleet.run(train, Fault("forward", 3, back_at=9), **arguments)
    for result in run.results:
        assert_near(result["weights"], calm["weights"])
        assert result["history"] == [pytest.approx(entry) for entry in calm["history"]]
    assert calm["history"][-1]["num_input_tokens_seen"] > 0


def test_the_trainer_s_own_checkpoint_starts_a_job_in_the_middle_of_an_epoch(fleet):
    options = {
        "save_strategy": "steps",
        "save_steps": 5,
        "save_total_limit": None,
        "load_best_model_at_end": False,
    }
    [whole, *_] = fleet.run(train, **options).results
    saved = json.loads((fleet.folder / "job/out/checkpoint-10/trainer_state.json").read_text())
    assert saved["global_step"] == 10
    run = fleet.run(train, Fault("forward", 12, back_at=15), resume="out/checkpoint-10", **options)
    for result in run.results:
        assert_near(result["weights"], whole["weights"])


class Subclass(transformers.Trainer):
    """As TRL's, it keeps metrics in lists, and saves more."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.names = None
        self.sums = {mode: collections.defaultdict(list) for mode in (True, False)}

    def compute_loss(self, model, inputs, *args, **kwargs):
        if self.names is None:
            self.names = ["words"]
        assert self.names == ["words"]
        self.sums[model.training]["words"] += inputs["input_ids"].sum(1).tolist()
        return super().compute_loss(model, inputs, *args, **kwargs)

    def _save_checkpoint(self, model, trial):
        if self.args.should_save:
            (folder := Path(f"out/checkpoint-{self.state.global_step}")).mkdir(exist_ok=True)
            (folder / "card").touch()
        super()._save_checkpoint(model, trial)


def fine_tune(replica, resume=None, patience=None, **options):
    bases = (Subclass,) if replica.is_oracle else (stayline.transformers.Trainer, Subclass)
    if not replica.is_oracle:
        os.makedirs(run_folder({}), exist_ok=True)  # As the launcher does.
    hub = mock.patch("transformers.trainer.hf_api").start()()
    hub.create_repo().repo_id = "repository"
    hub.upload_folder.side_effect = lambda repo_id, **_: Path(repo_id).touch() or mock.DEFAULT
    model = make_classifier()
    rows = [{"input_ids": row, "labels": row[0] % 2} for row in torch.randint(WORDS, [24, 5])]
    options = {"save_strategy": "epoch", "eval_strategy": "epoch", "save_total_limit": 1} | options
    size = BATCH * (REPLICAS if replica.is_oracle else 1)
    arguments = TrainingArguments("out", per_device_train_batch_size=size, use_cpu=True, **options)
    early = [transformers.EarlyStoppingCallback(patience, 10)] if patience else []
    trainer = type("Trainer", bases, {})(
        model, arguments, None, rows, rows, callbacks=[Director(replica), *early]
    )
    trainer.train(resume)
    evaluated = [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry]
    return {"evaluated": evaluated, "sums": trainer.sums}


def test_a_subclass_s_metrics_and_saves_outlive_the_first_leader(fleet):
    (old := fleet.folder / "job/out/checkpoint-500").mkdir(parents=True)
    os.utime(old, (0, 0))
    run = fleet.run(fine_tune, Fault("update", 1, leader=True), push_to_hub=True)
    assert run.results == [fleet.oracle(fine_tune)] * 2
    assert [p.parent.name for p in fleet.folder.glob("job/out/*/card")] == ["checkpoint-12"]
    assert (fleet.folder / "job/repository").exists()


def test_a_replica_rejoins_though_the_first_checkpoint_has_been_rotated_away(fleet):
    options = {"metric_for_best_model": "loss", "restore_callback_states_from_checkpoint": True}
    options |= {"patience": 4, "save_total_limit": None, "lr_scheduler_type": "constant"}
    fleet.run(fine_tune, num_train_epochs=1, **options)
    shutil.copytree(fleet.folder / "job/out/checkpoint-4", fleet.folder / "job/first")
    options["num_train_epochs"] = 9
    # With the checkpoint it makes its callbacks anew, and they have to heal.
    run = fleet.run(fine_tune, Fault("update", 12, back_at=14), resume="first", **options)
    assert [result["evaluated"] for result in run.results] == [[4, 8, 12, 16, 20]] * 3
    shutil.rmtree(fleet.folder / "job/out")
    shutil.copytree(fleet.folder / "job/first", fleet.folder / "job/out/checkpoint-4")
    os.utime(fleet.folder / "job/out/checkpoint-4", (0, 0))
    options = {"num_train_epochs": 5, "resume": "out/checkpoint-4"}
    run = fleet.run(fine_tune, Fault("update", 12, back_at=14), **options)
    assert [result["evaluated"] for result in run.results] == [[4, 8, 12, 16, 20]] * 3


def test_a_job_that_is_behind_the_trainer_s_last_checkpoint_goes_on_evaluating(fleet):
    variables = {"STAYLINE_CHECKPOINT_DIR": str(fleet.folder / "state")}
    drains = [Fault("update", 1, signal=signal.SIGTERM)] * 3
    assert fleet.run(fine_tune, *drains, fails=True, environment=variables).statuses == [75] * 3
    fleet.run(fine_tune)
    run = fleet.run(fine_tune, environment=variables, resume="out/checkpoint-12")
    assert run.results[0]["evaluated"] == [4, 8, 12]
