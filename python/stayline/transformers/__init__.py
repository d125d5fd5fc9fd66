"""Fault tolerance for the Trainer of Hugging Face's transformers."""

from stayline._trainers._versions import require

_TRAINER = "trainer:Trainer."
require(
    "transformers",
    "5.27",
    {
        _TRAINER + "set_initial_training_values": "args dataloader",
        _TRAINER + "_clip_grad_norm": "model",
        _TRAINER + "_finalize_training": "trial num_train_samples start_time",
        _TRAINER + "_get_grad_norm": "model grad_norm",
        _TRAINER + "_get_num_items_in_batch": "batch_samples device",
        _TRAINER + "_inner_training_loop": "",
        _TRAINER + "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch",
        _TRAINER + "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
        _TRAINER + "_run_epoch": "model epoch train_dataloader",
        _TRAINER + "_save_checkpoint": "model trial",
        _TRAINER + "_save_optimizer_and_scheduler": "output_dir",
        _TRAINER + "_save_scaler": "output_dir",
        _TRAINER + "_track_num_input_tokens": "inputs",
        _TRAINER + "evaluation_loop": "dataloader description prediction_loss_only ignore_keys",
        _TRAINER + "init_hf_repo": "",
        _TRAINER + "training_step": "model inputs num_items_in_batch",
        "trainer_callback:CallbackHandler.call_event": "event",
        "trainer_utils:rotate_checkpoints": "output_dir save_total_limit best_model_checkpoint",
    },
)

from stayline.transformers._trainer import Seq2SeqTrainer, Trainer  # noqa: E402

__all__ = ["Seq2SeqTrainer", "Trainer"]
